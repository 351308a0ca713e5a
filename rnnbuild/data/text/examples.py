"""Converts text records to examples."""

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, GROUP, SEQUENCE, SOURCE_ROW, TEXT
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text.tokenizer import LINE_END_ID, Tokenizer
from rnnbuild.data.text.vocabulary import encode_batch, require_token_limit
from rnnbuild.utils.arrays import Array


def encode_documents(records: pl.DataFrame, tokenizer: Tokenizer, targets: Array | None) -> Examples:
    texts = records[TEXT].to_list()
    require_token_limit(texts, tokenizer)
    ids = encode_batch(tokenizer, texts)
    values = np.insert(ids.values, ids.starts[ids.lengths == 0], tokenizer.empty_text_ids)
    ids = Ragged.from_lengths(values, np.maximum(ids.lengths, 1))
    origins = {"group": records[GROUP].to_numpy()} if GROUP in records.columns else {}
    return Examples(ids, targets, texts=texts, origins=origins | get_text_origins(records))


def get_text_origins(records: pl.DataFrame) -> dict[str, Array]:
    """Return each text's `rows`, and its `file` if there are several. A sentence's rows are its tokens' lines."""
    if SOURCE_ROW not in records.columns:
        return {}
    sequences = records[SEQUENCE].to_numpy().astype(np.int64)
    firsts, lasts = np.flatnonzero(np.diff(sequences, prepend=-1)), np.flatnonzero(np.diff(sequences, append=-1))
    rows, files = records[SOURCE_ROW].to_numpy(), records[FILE].gather(firsts)
    origins = {"file": files.cast(pl.String).to_numpy()} if files.n_unique() > 1 else {}
    return origins | {"rows": np.stack([rows[firsts], rows[lasts]], axis=1)}


def encode_sentences(records: pl.DataFrame, tokenizer: Tokenizer, tags: Array | None) -> Examples:
    """Return one example for each sentence. Each record is a token."""
    tokens = records.group_by(SEQUENCE, maintain_order=True).agg(TEXT)[TEXT].to_list()
    examples = encode_token_lists(tokens, tokenizer)
    targets = None if tags is None else Ragged(tags, examples.inputs.starts, examples.inputs.lengths)
    return Examples(examples.inputs, targets, texts=tokens, origins=get_text_origins(records))


def encode_token_lists(tokens: list[list[str]], tokenizer: Tokenizer) -> Examples:
    return Examples(
        Ragged.from_id_lists([[*map(tokenizer.get_cached_id, sentence)] for sentence in tokens]), texts=tokens
    )


def encode_corpus(records: pl.DataFrame, tokenizer: Tokenizer, window: int) -> Examples:
    """Return consecutive windows of one stream that starts with a line end. Each target is the next token."""
    stream = np.insert(encode_batch(tokenizer, records[TEXT].to_list()).values, 0, LINE_END_ID)
    starts = np.arange(0, len(stream) - 1, window)
    lengths = np.minimum(window, len(stream) - 1 - starts)
    return Examples(Ragged(stream, starts, lengths), Ragged(stream, starts + 1, lengths), is_contiguous=True)


def encode_lines(texts: list[str], tokenizer: Tokenizer) -> Examples:
    """Return one example for each text, preceded and followed by a line end."""
    require_token_limit(texts, tokenizer)
    lines = encode_batch(tokenizer, texts)
    stream = np.insert(lines.values, [*lines.starts, len(lines.values)], LINE_END_ID)
    inputs, targets = (Ragged.from_lengths(stream[shift:], lines.lengths + 1) for shift in (0, 1))
    return Examples(inputs, targets, texts=texts)
