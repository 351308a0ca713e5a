"""Line-based formats: labelled texts, and a corpus."""

import re
from pathlib import Path

import polars as pl

from rnnbuild.data.columns.frame import LABEL_NAME, LINE, TEXT_NAME
from rnnbuild.data.readers.file_io import read_numbered_lines, read_text
from rnnbuild.errors import RnnbuildError
from rnnbuild.spec.data import Data

FEW_LINES = 100  # Too few for each label to occur twice.
FASTTEXT_PREFIX = "__label__"
# A very long line is split at spaces, so that some of it can be held out.
CHUNK = re.compile(r".{1,1000}$|.{1,1000}(?= )|.{1,1000}")
SCHEMA = {LINE: pl.Int64, TEXT_NAME: pl.String}


def read_labelled(path: Path, data: Data) -> pl.DataFrame:
    """Return the rows of `label text` lines. If tabs follow the labels, labels may contain spaces."""
    text, label, line = pl.col(TEXT_NAME), pl.col(LABEL_NAME), pl.col("whole")
    lines = pl.DataFrame({"whole": read_text(path, data.encoding).split("\n")}).with_row_index(LINE, 1)
    lines = lines.with_columns(line.str.strip_chars()).cast({LINE: pl.Int64}).filter(line != "")
    # A text that merely contains a tab does not start with one of a few labels.
    first_fields = lines.filter(line.str.contains("\t"))["whole"].str.splitn("\t", 2).struct[0]
    uses_tabs = (
        2 * len(first_fields) > len(lines)
        and first_fields.str.contains(" ").any()
        and (
            first_fields.n_unique() <= max(len(first_fields) // 2, 1) or 1 < len(first_fields) == len(lines) < FEW_LINES
        )
    )
    for line_number in (
        lines.filter(~line.str.contains("\t"), ~line.is_in(first_fields.implode()))[LINE] if uses_tabs else ()
    ):
        raise RnnbuildError(f"{path}:{line_number}: other lines have a tab after their label, but this has none.")
    fields = (line if uses_tabs else line.str.replace(r"\s", "\t")).str.splitn("\t", 2).struct
    rows = lines.select(LINE, fields[1].fill_null("").alias(TEXT_NAME), fields[0].alias(LABEL_NAME))
    rows = rows.with_columns(pl.col(TEXT_NAME, LABEL_NAME).str.strip_chars())
    for line_number in rows.filter(label.str.starts_with(FASTTEXT_PREFIX), text.str.starts_with(FASTTEXT_PREFIX))[LINE]:
        raise RnnbuildError(
            f"{path}:{line_number}: this has several labels. For those, use a table with a binary column for each."
        )
    return rows.with_columns(label.str.strip_prefix(FASTTEXT_PREFIX))


def read_corpus(path: Path, data: Data) -> pl.DataFrame:
    """Return rows whose concatenation is the whole text, with a final line end."""
    lines = read_numbered_lines(path, data.encoding)
    rows = []
    for line_number, line in lines if lines[-1][1] else lines[:-1]:
        *chunks, last = CHUNK.findall(line) or [""]
        rows += [(line_number, chunk) for chunk in (*chunks, last + "\n")]
    return pl.DataFrame(rows, SCHEMA, orient="row")
