"""Learns an `Encoding` from the training split: the vocabulary, categories, labels and scaling."""

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import SEQUENCE, TEXT, get_target_column
from rnnbuild.data.columns.labels import count_values
from rnnbuild.data.columns.matching import get_category_key
from rnnbuild.data.columns.model_inputs import encode_column
from rnnbuild.data.columns.precision import choose_offset
from rnnbuild.data.conventions import Conventions
from rnnbuild.data.encoding import MAX_CATEGORIES, MAX_LABELS, Column, Encoding
from rnnbuild.data.spec_queries import get_target_names, predicts_future_rows
from rnnbuild.data.text.vocabulary import learn_tokenizer
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.spec.task import TargetType

MIN_ZERO_FRACTION = 0.05
MAX_UNCHECKED_DISTINCT = 50  # A column with more distinct values is rejected if few of them recur.


def learn_encoding(training: pl.DataFrame, spec: Spec, conventions: Conventions) -> Encoding:
    """Return the encoding of the `training` records, which were read with `conventions`."""
    encoding, target_names = Encoding(conventions=conventions), get_target_names(spec)
    # Future rows are predicted from the changes between rows, so those must survive rounding too.
    sequence_ids = training[SEQUENCE] if predicts_future_rows(spec) else None
    if spec.reads_text:
        encoding.tokenizer = learn_tokenizer(training[TEXT], spec)
    for name in to_list(spec.data.features):
        values = training[name]
        if values.dtype == pl.String:
            encoding.features.append(_learn_categories(name, values))
        else:
            offset = choose_offset(name, values, sequence_ids if name in target_names else None)
            encoding.features.append(_learn_scaling(name, values, offset))

    match spec.task.target_type:
        case TargetType.LABEL:
            encoding.labels = _learn_labels(target_names[0], training[get_target_column(target_names[0])])
        case TargetType.MULTI_LABEL:
            encoding.labels = target_names
            encoding.yes_or_no = True
        case TargetType.NUMBER:
            feature_offsets = {feature.name: feature.offset for feature in encoding.features}
            for name in target_names:
                values = training[get_target_column(name)]
                offset = feature_offsets[name] if name in feature_offsets else choose_offset(name, values)
                encoding.targets.append(_learn_scaling(name, values, offset))
    return encoding


def _learn_categories(name: str, values: pl.Series) -> Column:
    """Return a column whose categories are the most frequent spelling of each value."""
    spellings = {get_category_key(value): value for value in reversed(count_values(values))}
    categories = sorted(spellings.values())
    is_mostly_unique = len(categories) > MAX_UNCHECKED_DISTINCT and 2 * len(categories) > len(values)
    if len(categories) > MAX_CATEGORIES or is_mostly_unique:
        raise RnnbuildError(
            f"Column {name!r} has {len(categories):,} distinct values, such as {categories[0][:60]!r}: too many for "
            "a categorical feature. Name it as `data.text`, `data.time` or `data.group`, or list `data.features`."
        )
    return Column(name, constant=len(categories) == 1, categories=categories)


def _learn_scaling(name: str, values: pl.Series, offset: float) -> Column:
    """Return a numeric column with the mean and the standard deviation of `values` less `offset`."""
    numbers = encode_column(values.drop_nulls(), Column(name, offset=offset)).astype(np.float64)
    if not len(numbers):
        raise RnnbuildError(f"Column {name!r} has no values in the training split.")
    mean = float(numbers.mean())
    if numbers.min() == numbers.max():
        return Column(name, mean, constant=True, offset=offset)
    # A positive column can become negative later, as a temperature does. One that is often exactly zero is bounded.
    is_bounded = not offset and numbers.min() == 0 and np.mean(numbers == 0) >= MIN_ZERO_FRACTION
    return Column(name, mean, float(numbers.std()), non_negative=bool(is_bounded), offset=offset)


def _learn_labels(name: str, values: pl.Series) -> list[str]:
    """Return the distinct labels, sorted, with integers in numeric order."""
    labels = sorted(values.unique(), key=lambda label: (label.zfill(20) if label.isdigit() else label, label))
    if len(labels) < 2:
        raise RnnbuildError(f"The training split has only the label {format_list(labels)}, but needs at least two.")
    is_mostly_unique = len(labels) > MAX_UNCHECKED_DISTINCT and 10 * len(labels) > 9 * len(values)
    if len(labels) > MAX_LABELS or is_mostly_unique:
        raise RnnbuildError(
            f"Column {name!r} has {len(labels):,} labels in {len(values):,} rows, such as {labels[0][:60]!r}. "
            "For a numeric target, use `head: regress`."
        )
    return labels
