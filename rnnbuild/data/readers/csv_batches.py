"""Reads many small delimited files as one text, since a call into Polars costs more than parsing a small file."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path

import numpy as np
import polars as pl

from rnnbuild.data.columns.frame import FILE, LINE, WARNING
from rnnbuild.data.readers.csv_table import parse_delimited
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.data.readers.table import drop_empty_rows, read_table
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data, get_name_key
from rnnbuild.spec.files import NAMING_SUFFIXES, format_path, get_suffix

MAX_SMALL_FILE_BYTES, MAX_BATCH_FILES = 1 << 16, 1024


def read_table_files(paths: Sequence[Path], data: Data) -> Iterator[pl.DataFrame]:
    """Yield tables with a FILE column that together contain the rows of `paths`, in order."""
    for chunk in batched(paths, MAX_BATCH_FILES, strict=False):
        texts = {path: read_text(path, data.encoding) for path in chunk if len(chunk) > 1 and _is_small(path)}
        layouts = {path: _get_layout(text, data) for path, text in texts.items()}
        for layout, members in groupby(chunk, layouts.get):
            batch = list(members)
            if (
                layout
                and len(batch) > 1
                and (table := _parse_concatenated({path: texts[path] for path in batch}, data)) is not None
            ):
                yield table
                continue
            for path in batch:
                if (table := read_table(path, data)).is_empty():
                    raise RnnbuildError(f"{path} contains no data.")
                yield table.with_columns(pl.lit(format_path(path), pl.Categorical).alias(FILE))


def _is_small(path: Path) -> bool:
    return get_suffix(path) not in NAMING_SUFFIXES and path.is_file() and path.stat().st_size <= MAX_SMALL_FILE_BYTES


def _get_layout(text: str, data: Data) -> str | None:
    """Return a key that files with the same columns share, or None for a file that must be parsed alone."""
    first_line = text.partition("\n")[0]
    if text.count('"') % 2 or not re.search(r"\w", first_line):
        return None
    if not data.columns or any(get_name_key(name) in get_name_key(first_line) for name in data.columns):
        return first_line
    return re.sub(r"[^,;\t| ]+", "x", first_line)


def _parse_concatenated(texts: dict[Path, str], data: Data) -> pl.DataFrame | None:
    """Return the files' rows, or None on an error or warning, which must be reported for a single file."""
    terminated = [text if text.endswith("\n") else text + "\n" for text in texts.values()]
    line_offsets = np.cumsum([0, *(text.count("\n") for text in terminated)])
    try:
        table = parse_delimited("".join(terminated), next(iter(texts)), data)
    except RnnbuildError:
        return None
    if table.is_empty() or table[WARNING][0]:
        return None
    file_indices = np.searchsorted(line_offsets, table[LINE].to_numpy()) - 1
    files = pl.Series(FILE, [*map(format_path, texts)], pl.Categorical).gather(file_indices)
    table = table.with_columns(files, pl.col(LINE) - line_offsets[file_indices])
    has_header = table[LINE][0] > 1
    table = drop_empty_rows(table.filter(pl.col(LINE) > 1) if has_header else table, data)
    return table if table[FILE].n_unique() == len(texts) else None
