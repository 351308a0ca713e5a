"""Converts inputs from Python to examples: texts, token lists, arrays and DataFrames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import TEXT
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples
from rnnbuild.data.prediction.arrays import encode_arrays
from rnnbuild.data.prediction.dataframes import encode_dataframes, get_column_names, reset_named_index
from rnnbuild.data.spec_queries import has_target_per_row, predicts_next_token
from rnnbuild.data.text.examples import encode_documents, encode_lines, encode_token_lists
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec import Spec


def list_inputs(inputs: Any, encoding: Encoding) -> list[Any]:
    """Return `inputs` as a list. Raise RnnbuildError for one input whose items would be mistaken for inputs."""
    if hasattr(inputs, "columns") and not encoding.tokenizer:
        return [inputs]
    if hasattr(inputs, "columns") or isinstance(inputs, Mapping):
        expected = "its column of texts" if encoding.tokenizer else "a DataFrame, or a list of series"
        raise RnnbuildError(f"Got a {type(inputs).__name__}. Pass {expected}.")
    if not isinstance(inputs, Iterable):
        raise RnnbuildError(f"Expected a file's path or a list of inputs, but got {inputs!r:.60}.")
    if isinstance(inputs, np.ndarray) and inputs.shape[1:] == (len(encoding.features),):
        raise RnnbuildError(f"An array of shape {inputs.shape} is one series. Put it in a list.")
    return list(inputs)


def encode_texts(inputs: Sequence[Any], spec: Spec, encoding: Encoding) -> Examples:
    """Return an example for each text, or for each of a tagger's token lists."""
    tokenizer = encoding.tokenizer
    assert tokenizer is not None
    if has_target_per_row(spec):
        sentences = [tokenizer.split_for_tagging(item) if isinstance(item, str) else item for item in inputs]
        sentences = [list(tokens) if isinstance(tokens, Iterable) else [tokens] for tokens in sentences]
        if not all(isinstance(token, str) for tokens in sentences for token in tokens):
            raise RnnbuildError("A tagger accepts texts, or lists of tokens that are strings.")
        _reject_surrogates("".join(map("".join, sentences)))
        return encode_token_lists(sentences, tokenizer)
    for input_number, text in enumerate(inputs, 1):
        if not isinstance(text, str):
            raise RnnbuildError(f"This model reads text, but input {input_number} is of type {type(text).__name__}.")
    _reject_surrogates("".join(inputs))
    if predicts_next_token(spec):
        return encode_lines(list(inputs), tokenizer)
    return encode_documents(pl.DataFrame({TEXT: list(inputs)}, {TEXT: pl.String}), tokenizer, None)


def encode_series(inputs: Sequence[Any], spec: Spec, encoding: Encoding, warnings: list[str]) -> Iterator[Examples]:
    """Yield the examples of arrays and DataFrames, in order. Each input is independent of the others.

    An input can have several examples. Where there are several inputs, such examples have a `series` number from 1.
    """
    numbered_inputs = enumerate(map(reset_named_index, inputs), 1)
    for column_names, batch in groupby(numbered_inputs, lambda item: get_column_names(item[1])):
        if column_names:
            examples = encode_dataframes(dict(batch), column_names, spec, encoding, warnings)
        else:
            examples = encode_arrays(dict(batch), spec, encoding, warnings)
        if len(inputs) == 1:
            examples.origins.pop("series", None)
        yield examples


def _reject_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RnnbuildError("A text has an unpaired surrogate: half a character, as in a truncated emoji.") from None
