"""Converts new tables, from files or DataFrames, to examples in the way that the training data was converted."""

from dataclasses import replace

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, TEXT
from rnnbuild.data.columns.records import RecordParser
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.example_builder import build_examples, explain_no_examples
from rnnbuild.data.examples import Examples
from rnnbuild.data.spec_queries import predicts_next_token
from rnnbuild.data.text.examples import encode_lines, get_text_origins
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec


def encode_tables(
    tables: list[pl.DataFrame],
    source: str,
    spec: Spec,
    encoding: Encoding,
    warnings: list[str],
    *,
    with_targets: bool = False,
    keep_short: bool = False,
    with_file_origin: bool = False,
) -> Examples:
    """Return the examples of `tables`, which it empties. Raise RnnbuildError, naming `source`, if there are none.

    With `keep_short`, an input that is shorter than a window is one example. With `with_file_origin`, the examples
    have a `file` origin even if there is only one file.
    """
    records = RecordParser(spec, encoding, warnings).parse_tables(tables, with_targets)
    if predicts_next_token(spec) and not with_targets:
        # Each text has its own prediction, whereas training and evaluation read all of them as one stream.
        assert encoding.tokenizer is not None
        lines = [text.removesuffix("\n") for text in records[TEXT]]
        return replace(encode_lines(lines, encoding.tokenizer), origins=get_text_origins(records))
    examples = None
    if not records.is_empty():
        (examples,) = build_examples(records, spec, encoding, warnings, keep_short=keep_short)
    if not examples:
        raise RnnbuildError(" ".join([f"{source} has no examples.", *warnings, explain_no_examples(spec)]))
    if with_file_origin and "file" not in examples.origins:
        examples.origins["file"] = np.full(len(examples), records[FILE][0], object)
    return examples
