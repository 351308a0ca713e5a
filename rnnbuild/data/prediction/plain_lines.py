"""Detects whether a new file has one plain text per line, or is in the training data's format."""

import re
from collections.abc import Sequence
from pathlib import Path

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.prediction.label_words import MIN_LABELLED_FRACTION, count_label_words, starts_with_labels
from rnnbuild.data.readers.conll import COLUMNS_COMMENT, CONLLU_ROW
from rnnbuild.data.readers.csv_dialect import SEPARATORS, find_dialect
from rnnbuild.data.readers.file_io import read_text
from rnnbuild.data.spec_queries import get_text_name, predicts_next_token
from rnnbuild.spec import Spec
from rnnbuild.spec.data import SPLITS
from rnnbuild.spec.files import NAMING_SUFFIXES, TABLE_SUFFIXES, get_suffix
from rnnbuild.spec.spec import SUFFIX_FORMATS

SAMPLE_LINES = 1000
MAX_COINCIDENT_LINES = 8  # This many sentences can have the same word count by chance.


def has_plain_lines(path: Path, spec: Spec, encoding: Encoding) -> bool:
    """Return whether each line of the file is one text, with no label or other column."""
    match spec.format:
        case "table":
            has_table_suffix = get_suffix(path) in (*TABLE_SUFFIXES, _get_training_suffix(spec))
            return not (has_table_suffix or has_named_columns(path, spec))
        case "conll":
            return not _has_one_token_per_line(path, spec, encoding)
        case "labelled" if not predicts_next_token(spec):
            lines = [line.strip() for line in read_text(path, spec.data.encoding).split("\n") if line.strip()]
            sample = lines[:: len(lines) // SAMPLE_LINES + 1]
            return not (_is_split_file(path, spec) or starts_with_labels(path, sample, spec, encoding))
        case "labelled":
            return True
    return spec.format == "text"


def has_named_columns(path: Path, spec: Spec) -> bool:
    """Return whether the file's format always names its columns, or its header has the text column."""
    if get_suffix(path) in NAMING_SUFFIXES:
        return True
    dialect = find_dialect(read_text(path, spec.data.encoding), SEPARATORS[:-1], [get_text_name(spec)])
    if dialect and dialect.uniform and get_suffix(path) == ".csv" and _get_training_suffix(spec) != ".csv":
        return True  # Whatever its header, its lines are not texts.
    return bool(dialect and dialect.has_names and not dialect.title_rows)


def _has_one_token_per_line(path: Path, spec: Spec, encoding: Encoding) -> bool:
    lines = read_text(path, spec.data.encoding).strip().split("\n")
    data_lines = [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    if (
        get_suffix(path) in SUFFIX_FORMATS
        or COLUMNS_COMMENT.match(lines[0])
        or (data_lines and CONLLU_ROW.fullmatch(data_lines[0]))
    ):
        return True
    is_tab_separated = all("\t" in line for line in data_lines)
    rows = [line.strip().split("\t" if is_tab_separated else None) for line in data_lines[:SAMPLE_LINES]]
    if len(widths := set(map(len, rows))) != 1:
        return False
    (width,) = widths
    if width == 1:  # A sentence in a script without spaces is one column too.
        assert encoding.tokenizer
        return sum(len(encoding.tokenizer.split_for_tagging(word)) for (word,) in rows) < 3 * len(rows)
    if any(_are_mostly_labels(column, spec, encoding) for column in zip(*rows, strict=True)):
        return True
    if is_tab_separated:
        return 2 * sum(" " in "".join(row) for row in rows) < len(rows)
    blank_count = sum(not line.strip() for line in lines)
    has_sentence_blocks = blank_count > 0 and len(lines) - blank_count >= 1.5 * (blank_count + 1)
    # A few equally long sentences are distinguished from columns by the width of the training data.
    return has_sentence_blocks and (width <= _get_training_width(spec) or len(rows) > MAX_COINCIDENT_LINES)


def _get_training_width(spec: Spec) -> int:
    """Return the training data's column count as far as the spec shows it, or 0."""
    names = (get_text_name(spec), *spec.data.targets)
    column_numbers = [int(digits) for name in names for digits in re.findall(r"^column_(\d+)$", name)]
    return len(spec.data.columns or ()) or max(column_numbers, default=0)


def _get_training_suffix(spec: Spec) -> str:
    return get_suffix(spec.data.get_paths("train")[0])


def _are_mostly_labels(words: Sequence[str], spec: Spec, encoding: Encoding) -> bool:
    return count_label_words(words, spec, encoding) > MIN_LABELLED_FRACTION * len(words)


def _is_split_file(path: Path, spec: Spec) -> bool:
    """Return whether `path` is one of the run's training, validation or test files."""
    return any(str(path) in spec.data.get_paths(split) for split in SPLITS)
