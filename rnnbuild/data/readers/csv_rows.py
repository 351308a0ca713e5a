"""Splits a delimited file into rows, one block at a time, so that a large file is never copied whole.

Polars splits every block that it can. The `csv` module handles separators and line ends inside quotes, for which Polars
reports no line numbers.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import LINE
from rnnbuild.errors import RnnbuildError

BLOCK_CHARACTERS, BLOCK_ROWS = 1 << 23, 100_000
# In tab-separated files a quote is usually just text. It is syntax only around a whole field with no tab.
QUOTED_FIELD = re.compile(r'(?<![^\t\n])"((?:[^"\t]|"")*+)"(?![^\t\n])')

csv.field_size_limit(2**31 - 1)


class RowBlock(NamedTuple):
    texts: pl.Series  # Without any quoting.
    separator: str  # The field separator in `texts`.
    lines: np.ndarray[Any, Any]  # The first line of each row.
    multiline_indices: Sequence[int] = ()  # The rows that span several lines.

    def to_frame(self, names: Sequence[str]) -> pl.LazyFrame:
        """Return the columns `names` and LINE. The last name gets the rest of a row, and a short row has nulls."""
        fields = pl.first().str.splitn(self.separator, len(names)).struct.rename_fields(names).alias(" cells")
        return pl.LazyFrame({"row": self.texts, LINE: self.lines}).select(fields, LINE).unnest(" cells")


def split_rows(text: str, separator: str, line: int, path: Path) -> Iterator[RowBlock]:
    """Yield the rows from `line` on. `text` has no carriage return, so that character can serve as a sentinel."""
    start = 0
    for _ in range(line - 1):
        start = text.index("\n", start) + 1
    unquoted_pattern = f'[^"{pl.escape_regex(separator)}]*'
    field = f'("{unquoted_pattern}"|{unquoted_pattern})'
    blocks = iterate_blocks(text, separator, start, size=BLOCK_CHARACTERS)
    for block in blocks:
        texts = _split_lines(block)
        if '"' in block:
            if not texts.str.contains(f"^{field}({pl.escape_regex(separator)}{field})*$").all():
                rest = chain([block], blocks)
                yield from (
                    [_split_tab_rows("".join(rest), line)]
                    if separator == "\t"
                    else _split_quoted_rows(rest, separator, line, path)
                )
                return
            texts = texts.str.replace_all('"', "", literal=True)  # No quote in this block is significant.
        yield RowBlock(texts, separator, np.arange(line, line := line + len(texts)))


def iterate_blocks(text: str, separator: str, start: int = 0, *, size: int) -> Iterator[str]:
    """Yield blocks of complete lines. In space-aligned columns, each run of spaces becomes one."""
    while start < len(text):
        stop = text.find("\n", start + size) + 1 or len(text)
        block, start = text[start:stop], stop
        if separator == " ":
            block = pl.Series([block]).str.replace_all(r"[ \t]+", " ").str.replace_all(r"(?m)^ | $", "")[0]
        yield re.sub(r'" +$', '"', block, flags=re.MULTILINE) if '"' in block else block


def parse_rows(blocks: Iterable[str], separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line, counted from 1, and its fields."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    lines = chain.from_iterable(map(io.StringIO, blocks))
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise _MalformedRowError(line) from None


class _MalformedRowError(Exception):
    """Its argument is the row's first line."""


def _split_quoted_rows(blocks: Iterable[str], separator: str, first_line: int, path: Path) -> Iterator[RowBlock]:
    rows = ((first_line - 1 + line, "\r".join(fields)) for line, fields in parse_rows(blocks, separator, strict=True))
    try:
        while batch := list(islice(rows, BLOCK_ROWS)):
            lines, texts = zip(*batch, strict=True)
            multiline_indices = [index for index, text in enumerate(texts) if "\n" in text]
            yield RowBlock(pl.Series(texts, dtype=pl.String), "\r", np.array(lines), multiline_indices)
    except _MalformedRowError as error:
        raise RnnbuildError(
            f'{path}:{first_line - 1 + error.args[0]}: a field starts with a quote (") but does not end with one. '
            "Quote the whole field, and double each quote inside it."
        ) from None


def _split_tab_rows(text: str, first_line: int) -> RowBlock:
    texts = _split_lines(QUOTED_FIELD.sub(lambda field: field[1].replace('""', '"').replace("\n", "\r "), text))
    line_counts = texts.str.count_matches("\r").to_numpy().astype(np.int64) + 1
    lines = line_counts.cumsum() - line_counts + first_line
    return RowBlock(texts.str.replace_all("\r ", "\n"), "\t", lines, np.flatnonzero(line_counts > 1).tolist())


def _split_lines(text: str) -> pl.Series:
    """Return the lines. Without the prepended one, Polars would treat a text that starts with `x^` as compressed."""
    return pl.read_lines(f"\n{text}".encode()).to_series()[1:]
