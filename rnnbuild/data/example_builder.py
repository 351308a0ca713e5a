"""Converts records to examples. Training, files and DataFrames all use this one path."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import get_target_column
from rnnbuild.data.columns.model_inputs import (
    describe_changed_constants,
    describe_unseen_categories,
    encode_column,
    encode_features,
)
from rnnbuild.data.encoding import Column, Encoding
from rnnbuild.data.examples import Examples
from rnnbuild.data.series.windows import build_series_examples
from rnnbuild.data.spec_queries import get_target_names, predicts_future_rows, predicts_one_label
from rnnbuild.data.text.examples import encode_corpus, encode_documents, encode_sentences
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.errors import format_list
from rnnbuild.spec import Spec
from rnnbuild.utils.arrays import Array


def build_examples(
    records: pl.DataFrame,
    spec: Spec,
    encoding: Encoding,
    warnings: list[str],
    split_masks: Sequence[Array] | None = None,
    keep_short: bool = False,
) -> list[Examples]:
    """Return the examples of each mask in `split_masks`. The default is one mask of all records.

    With `keep_short`, a file that is shorter than a window is one example.
    """
    split_masks = split_masks or [np.ones(len(records), bool)]
    targets, labels = _encode_targets(records, spec, encoding)
    warnings += _describe_unseen_values(records, encoding, labels)
    if encoding.tokenizer is None:
        inputs = encode_features(records, encoding)
        warnings += describe_changed_constants(inputs, encoding)
        splits = [
            build_series_examples(records, inputs, targets, mask, spec, warnings, keep_short) for mask in split_masks
        ]
    else:
        splits = [_build_text_examples(records, targets, mask, spec, encoding.tokenizer) for mask in split_masks]
    return [replace(examples, labels=labels) for examples in splits]


def explain_no_examples(spec: Spec) -> str:
    """Return the end of an error message, which says how much data an example needs."""
    if spec.reads_text or not spec.data.window:
        return "There is too little data for one example."
    row_count, options = spec.data.window, "`data.window`"
    if predicts_future_rows(spec):
        row_count, options = row_count + spec.task.horizon, f"{options} or the horizon"
    return f"An example needs {row_count:,} consecutive rows with no gap. Add rows, or lower {options}."


def _build_text_examples(
    records: pl.DataFrame, targets: Array | None, mask: Array, spec: Spec, tokenizer: Tokenizer
) -> Examples:
    if spec.task.carries_state:
        return encode_corpus(records.filter(mask), tokenizer, spec.data.window or 1)
    encode_records = encode_sentences if spec.task.predicts_each_step else encode_documents
    return encode_records(records.filter(mask), tokenizer, None if targets is None else targets[mask])


def _describe_unseen_values(records: pl.DataFrame, encoding: Encoding, labels: list[str]) -> Iterator[str]:
    """Yield warnings about the labels and categories that training lacked."""
    if new_labels := labels[len(encoding.labels) :]:
        yield f"Training never saw the label {format_list(new_labels, 5)}, only {format_list(encoding.labels, 5)}."
    for column in encoding.features:
        if column.categories:
            yield from describe_unseen_categories(records[column.name], column)


def _encode_targets(records: pl.DataFrame, spec: Spec, encoding: Encoding) -> tuple[Array | None, list[str]]:
    """Return each record's target, or None if there are none; and the model's labels followed by any unseen ones."""
    names = [get_target_column(name) for name in get_target_names(spec)]
    if not names or names[0] not in records.columns:
        return None, encoding.labels
    if not predicts_one_label(spec):
        columns = encoding.targets or [Column(label) for label in encoding.labels]
        values = [encode_column(records[name], column) for name, column in zip(names, columns, strict=True)]
        return np.stack(values, axis=1), encoding.labels
    runs = records[names[0]].rle().struct.unnest()
    labels = encoding.labels + sorted(set(runs["value"].unique()) - set(encoding.labels))
    indices = runs["value"].replace_strict(labels, range(len(labels)), return_dtype=pl.Int32)
    return indices.to_numpy().repeat(runs["len"]), labels
