"""Loads a spec's training, validation and test examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from rnnbuild.data import readers
from rnnbuild.data.columns.frame import CASE, FILE, ROW, SEQUENCE, TEXT, get_run_ids
from rnnbuild.data.columns.records import RecordParser
from rnnbuild.data.columns.roles import assign_roles
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.encoding_learner import learn_encoding
from rnnbuild.data.example_builder import build_examples, explain_no_examples
from rnnbuild.data.examples import Examples
from rnnbuild.data.prediction.label_words import measure_label_word_rates
from rnnbuild.data.spec_queries import predicts_future_rows, predicts_next_token, predicts_one_label
from rnnbuild.data.splits import split_records
from rnnbuild.data.text.unicode import is_space_delimited
from rnnbuild.errors import RnnbuildError, format_list
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.spec.defaults import apply_data_defaults
from rnnbuild.spec.files import expand_patterns

SAMPLE_TEXTS = 1000


@dataclass
class Dataset:
    spec: Spec  # With the defaults of `data` filled in.
    encoding: Encoding
    splits: dict[str, Examples]  # By split: `train`, and `validation` and `test` if they exist.
    warnings: list[str]  # What was inferred, dropped or filled in.


def load_dataset(spec: Spec, encoding: Encoding | None = None, with_test: bool = True) -> Dataset:
    """Return the spec's examples. The encoding is learnt from the training split, unless a run's is passed."""
    paths, warnings = _list_training_files(spec)
    tables = readers.read_all(paths, spec.format, spec.data)
    explicit_options = spec.data
    if encoding is None:  # A run's spec already names every role.
        spec = assign_roles(spec, tables, warnings)
    if spec.data.features and not explicit_options.features and spec.format != "ts":
        order = f", in the order of {format_list(to_list(spec.data.time))}" if spec.data.time else ""
        warnings.append(f"The features are {format_list(to_list(spec.data.features))}{order}.")

    parser = RecordParser(spec, encoding, warnings)
    file_row_counts = _count_file_rows(tables)
    records = parser.parse_tables(tables)
    if records.is_empty():
        raise RnnbuildError(f"No rows are left to train on. {' '.join(warnings)}")
    masks = split_records(records, spec, file_row_counts)
    training = records.filter(masks["train"])
    spec = _apply_defaults(spec, training)
    if predicts_future_rows(spec) and not explicit_options.window:
        warnings.append(f"Each forecast reads the last {spec.data.window:,} rows. `data.window` sets that.")
    if encoding is None:
        encoding = learn_encoding(training, spec, parser.conventions)
        if spec.format == "labelled" and not predicts_next_token(spec):
            encoding.conventions.label_word_rates = measure_label_word_rates(training[TEXT], spec, encoding)
    del training

    if not with_test:
        masks.pop("test", None)
    splits = dict(zip(masks, build_examples(records, spec, encoding, warnings, list(masks.values())), strict=True))
    for split in ("validation", "test") if with_test else ("validation",):
        if patterns := spec.data.get_paths(split):
            tables = readers.read_all(expand_patterns(patterns), spec.format, spec.data)
            records = RecordParser(spec, encoding, warnings).parse_tables(tables)
            (splits[split],) = build_examples(records, spec, encoding, warnings)

    _require_examples(splits, spec, warnings)
    if "validation" in splits and not splits["validation"]:
        warnings.append("There is too little data to hold any out for validation.")
        del splits["validation"]
        spec = spec.override(data={"validation": 0}, train={"patience": None, "min_epochs": None})
    warnings += _describe_encoding(encoding, splits["train"], spec)
    return Dataset(spec, encoding, splits, warnings)


def _list_training_files(spec: Spec) -> tuple[list[Path], list[str]]:
    """Return the training files and warnings. A file that a held-out split also names is left to that split."""
    held_out_patterns = [*spec.data.get_paths("validation"), *spec.data.get_paths("test")]
    held_out_paths = {path.resolve() for path in expand_patterns(held_out_patterns)}
    paths = expand_patterns(spec.data.get_paths("train"))
    excluded = dict.fromkeys(path for path in paths if held_out_paths and path.resolve() in held_out_paths)
    if len(excluded) == len(paths):
        return paths, ["The training files are also the held-out files, so the metrics say nothing about new data."]
    if not excluded:
        return paths, []
    names = format_list((path.name for path in excluded), 5)
    warning = f"These files are held out, and so are not trained on: {names}."
    return [path for path in paths if path not in excluded], [warning]


def _count_file_rows(tables: list[pl.DataFrame]) -> dict[str, int]:
    """Return the row count of each file. A directory's cases are counted under its first file."""
    counts: dict[str, int] = {}
    for table in tables:
        if CASE in table.columns or table[FILE][0] == table[FILE][-1]:
            counts[table[FILE][0]] = table[ROW][-1]
        else:
            counts |= dict(table.group_by(FILE, maintain_order=True).agg(pl.col(ROW).last()).iter_rows())
    return counts


def _apply_defaults(spec: Spec, training: pl.DataFrame) -> Spec:
    """Return `spec` with the data options whose defaults depend on the training records."""
    sequence_lengths = np.bincount(get_run_ids(training[SEQUENCE]))
    median_length = int(np.median(np.repeat(sequence_lengths, sequence_lengths)))  # Weighted by rows.
    has_spaces = spec.reads_text and is_space_delimited(training[TEXT].gather_every(len(training) // SAMPLE_TEXTS + 1))
    return apply_data_defaults(spec, len(training), median_length, has_spaces)


def _require_examples(splits: dict[str, Examples], spec: Spec, warnings: list[str]) -> None:
    """Raise RnnbuildError if training has only one target, or a split other than the default validation is empty."""
    for split, examples in splits.items():
        is_optional = split == "validation" and split not in spec.data.model_fields_set
        if not examples and not is_optional:
            raise RnnbuildError(" ".join([f"The {split} split has no examples.", explain_no_examples(spec), *warnings]))
    if len(splits["train"]) == 1 and not (spec.reads_text or spec.task.predicts_each_step or spec.data.window):
        raise RnnbuildError("The entire series is one example. Set `data.window` or `data.group` to divide it.")


def _describe_encoding(encoding: Encoding, training: Examples, spec: Spec) -> Iterator[str]:
    """Yield warnings about categorical and constant features, and labels that no training example has."""
    for column in encoding.features:
        if column.categories:
            categories = format_list(column.categories, 3)
            yield f"Column {column.name!r} is not numeric, so it is read as a category: {categories}."
    for column in encoding.features:
        if column.constant:
            yield f"Column {column.name!r} is constant in the training split."
    if predicts_one_label(spec) and isinstance(training.targets, np.ndarray):
        absent_labels = np.delete(encoding.labels, np.unique(training.targets)).tolist()
        if absent_labels:
            yield f"No training window has the label {format_list(absent_labels)}."
