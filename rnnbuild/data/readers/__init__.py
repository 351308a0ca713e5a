"""A reader for each format. Each returns a table of strings, with each row's source line."""

from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import CASE, FILE, ROW
from rnnbuild.data.readers.conll import read_conll
from rnnbuild.data.readers.csv_batches import read_table_files
from rnnbuild.data.readers.directories import read_class_directories
from rnnbuild.data.readers.table import read_table
from rnnbuild.data.readers.text import read_corpus, read_labelled
from rnnbuild.data.readers.ts import read_ts
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data, Format
from rnnbuild.spec.files import format_path

READERS: dict[Format, Callable[[Path, Data], pl.DataFrame]] = {
    "table": read_table,
    "ts": read_ts,
    "conll": read_conll,
    "text": read_corpus,
    "labelled": read_labelled,
    "folders": read_class_directories,
}


def read_file(path: Path, file_format: Format, data: Data) -> pl.DataFrame:
    if path.is_dir() != (file_format == "folders"):
        raise RnnbuildError(f"{path} is a {'directory' if path.is_dir() else 'file'}, but the format is {file_format}.")
    return add_source_columns(READERS[file_format](path, data), format_path(path))


def read_all(paths: Sequence[Path], file_format: Format, data: Data) -> list[pl.DataFrame]:
    """Return the files' rows in order. One table may contain several small files."""
    if file_format != "table" or any(path.is_dir() for path in paths):
        return [read_file(path, file_format, data) for path in paths]
    return [add_source_columns(table, table[FILE][0]) for table in read_table_files(paths, data)]


def add_source_columns(frame: pl.DataFrame, source: str) -> pl.DataFrame:
    """Return `frame` with its FILE and ROW columns."""
    if frame.is_empty():
        raise RnnbuildError(f"{source} contains no data.")
    if FILE not in frame.columns:
        frame = frame.with_columns(pl.lit(source, pl.Categorical).alias(FILE))
    if CASE in frame.columns:
        row = pl.col(CASE).rle_id()
    elif frame[FILE][0] == frame[FILE][-1]:
        row = pl.int_range(pl.len())
    else:
        row = pl.int_range(pl.len()).over(FILE)
    return frame.with_columns((row + 1).cast(pl.Int64).alias(ROW))
