"""Detects a file's format from its name and its lines."""

import re
from collections import Counter
from pathlib import Path

from rnnbuild.data.readers.csv_dialect import SEPARATORS
from rnnbuild.data.readers.csv_table import NUMBER
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.data.text.tokenizer import UNKNOWN
from rnnbuild.spec.data import Data, Format
from rnnbuild.spec.files import TABLE_SUFFIXES, get_suffix
from rnnbuild.spec.spec import SUFFIX_FORMATS
from rnnbuild.spec.task import OutputAxis, TargetType, Task

SAMPLE_LINES = 2000
MAX_LABELS = 200


def detect_format(path: Path, data: Data, task: Task | None) -> Format:
    target_type = task.target_type if task else None
    output_axis = task.output_axis if task else None
    if path.is_dir():
        return "folders"
    if get_suffix(path) in SUFFIX_FORMATS:
        return SUFFIX_FORMATS[get_suffix(path)]
    if get_suffix(path) in set(TABLE_SUFFIXES) - {".tsv"} or data.group or output_axis is OutputAxis.HORIZON:
        return "table"
    lines = read_text(path, data.encoding).strip().split("\n")
    rows = [line.split() for line in lines[:SAMPLE_LINES] if line.strip()]
    if get_suffix(path) == ".tsv":
        # A table can have empty rows too, but then it has a header or numbers.
        lacks_header = sum(row[-1] == rows[0][-1] for row in rows) > 1
        words = 2 * sum(row[0].isalpha() for row in rows) > len(rows)
        return "conll" if lacks_header and words and _has_tagged_sentences(lines, rows) else "table"
    if not rows:
        return "text"
    fields = re.split(r"[\s,;|]+", "\n".join(lines[:SAMPLE_LINES]))
    if sum(bool(re.fullmatch(NUMBER, field)) for field in fields) > 0.9 * len(fields):
        return "table"
    if _has_tagged_sentences(lines, rows):
        return "conll"
    if data.text or data.target or data.columns:
        return "table"
    # Sampled from the whole file, which may be sorted by label.
    first_fields = [
        re.split("\t" if "\t" in line else " ", line.strip())[0]
        for line in lines[:: len(lines) // SAMPLE_LINES + 1]
        if line.strip()
    ]
    several_tabs = lines[0].count("\t") > 1
    has_header = Counter(first_fields)[first_fields[0]] == 1 and bool(re.search(r"[\t,;|]", lines[0]))
    starts_with_number = (
        all(len(row) > 1 and re.fullmatch(NUMBER, row[0]) for row in rows) and target_type is not TargetType.TOKEN
    )
    if (
        (starts_with_number or (_are_labels(first_fields) and not has_header)) and not several_tabs
    ) or target_type is TargetType.NUMBER:
        return "labelled"
    counts = ([line.count(separator) for line in lines[:SAMPLE_LINES] if line.strip()] for separator in SEPARATORS[:-1])
    if target_type is not TargetType.TOKEN and any(_is_regular(line_counts, 1) for line_counts in counts):
        return "table"
    return "labelled" if output_axis is OutputAxis.SEQUENCE else "text"


def select_corpus_tokens(path: Path, data: Data) -> str:
    """Return `spaces` for a tokenized corpus, and otherwise `chars`, which suits most small corpora."""
    text = read_text(path, data.encoding)
    return "spaces" if f" {UNKNOWN} " in text or text.count(" . ") > len(text) / 1000 else "chars"


def _has_tagged_sentences(lines: list[str], rows: list[list[str]]) -> bool:
    widths = [len(row) for row in rows if row[0][0] != "#"]
    return len(rows) < len(lines[:SAMPLE_LINES]) and _is_regular(widths, 2) and _are_labels([row[-1] for row in rows])


def _is_regular(counts: list[int], min_count: int) -> bool:
    modal_count, lines = Counter(counts).most_common(1)[0] if counts else (0, 0)
    return modal_count >= min_count and lines > 0.95 * len(counts)


def _are_labels(values: list[str]) -> bool:
    return 2 <= len(set(values)) <= min(MAX_LABELS, max(2, len(values) // 4))
