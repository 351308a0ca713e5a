"""Finds the separator and the header of a delimited file."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from rnnbuild.data.readers.csv_rows import iterate_blocks, parse_rows
from rnnbuild.spec.data import get_name_key

SEPARATORS = ("\t", ";", ",", "|", " ")  # The earlier wins a tie: a comma can also be a decimal mark.
NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
SAMPLE_ROWS = 100
MAX_FULL_TITLE_ROWS = 3  # Rows above a header that have as many values as the header.
SAMPLE_CHARACTERS, SAMPLE_BLOCK = 1 << 20, 1 << 14


class Dialect(NamedTuple):
    separator: str
    first_line: int  # The table's first line, after any title.
    title_rows: int
    has_names: bool  # Whether that line contains any of the expected column names.
    uniform: bool  # Whether that line has several fields, and every later row has as many.


def find_dialect(text: str, separators: Sequence[str], names: Sequence[str]) -> Dialect | None:
    """Return the dialect that finds the most `names` in one row, and then the most regular row widths."""
    candidates = []
    for separator in (NAMED_SEPARATORS.get(name, name) for name in separators):
        sample = parse_rows(
            iterate_blocks(text[:SAMPLE_CHARACTERS], separator, size=SAMPLE_BLOCK), separator, strict=False
        )
        if not (
            numbered_rows := list(islice(((line, row) for line, row in sample if _count_values(row)), SAMPLE_ROWS))
        ):
            continue
        lines, rows = zip(*numbered_rows, strict=True)
        header_index, name_count = _find_header_row(rows, names, separator)
        header_index = header_index if name_count else _find_first_complete_row(rows)
        regularity = _compute_regularity(rows[header_index:])
        has_columns = len(rows[header_index]) > 1 and (regularity == 1 if separator == " " else regularity > 0.6)
        # Without a header match, a separator that splits the rows evenly beats one that is absent.
        score = (name_count, has_columns, separator != " ", round(regularity, 1), -header_index)
        uniform = has_columns and all(len(row) == len(rows[header_index]) for row in rows[header_index:])
        candidates.append((score, Dialect(separator, lines[header_index], header_index, name_count > 0, uniform)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _find_header_row(rows: Sequence[list[str]], names: Sequence[str], separator: str) -> tuple[int, int]:
    """Return the index of the row with the most `names`, and their count. A lone match within the data is ignored."""
    expected_keys = set(map(get_name_key, names))
    counts = [len(expected_keys & {get_name_key(value.strip('"')) for value in row}) for row in rows]
    header_index = counts.index(name_count := max(counts))
    is_below_table = (
        sum(_count_values(row) >= _count_values(rows[header_index]) for row in rows[:header_index])
        > MAX_FULL_TITLE_ROWS
    )
    is_in_sentence = separator == " " and (header_index > 0 or _compute_regularity(rows) < 1)
    return header_index, 0 if name_count == 1 and (is_below_table or is_in_sentence) else name_count


def _find_first_complete_row(rows: Sequence[list[str]]) -> int:
    modal_value_count = Counter(map(_count_values, reversed(rows))).most_common(1)[0][0]
    modal_width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    return next(
        (
            index
            for index, row in enumerate(rows)
            if len(row) >= modal_width - 1 and 2 * _count_values(row) > modal_value_count
        ),
        0,
    )


def _compute_regularity(rows: Sequence[list[str]]) -> float:
    """Return the fraction of rows that are as wide as the first."""
    return float(np.mean([_get_trimmed_width(row) <= len(rows[0]) <= len(row) + 1 for row in rows]))


def _count_values(row: list[str]) -> int:
    return sum(bool(value.strip()) for value in row)


def _get_trimmed_width(row: list[str]) -> int:
    """Return the field count, excluding trailing empty fields."""
    return max((index for index, value in enumerate(row, 1) if value.strip()), default=0)
