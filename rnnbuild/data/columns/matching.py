"""Matches a new file's column names and categories to those of the training data.

This module is copied into the exported `run.py`, so it needs only the standard library and `get_name_key`.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from rnnbuild.spec.data import get_name_key


def find_columns(columns: Sequence[str], name: str) -> list[str]:
    """Return the columns that `name` could mean: the exact one, else those that match in all but case and spacing."""
    if name in columns:
        return [name]
    key = get_name_key(name)
    matches = [column for column in columns if get_name_key(column) == key]
    return matches or [column for column in columns if get_name_key(column).replace(" ", "") == key.replace(" ", "")]


def get_category_key(value: str) -> str:
    """Return the key that all spellings of a category share. A single letter keeps its case."""
    return value if len(value) == 1 else get_name_key(unicodedata.normalize("NFKC", value))


class CategoryMatcher:
    """Looks a value up among categories: exactly, then by spelling, then as a number."""

    def __init__(self, categories: Sequence[str]) -> None:
        self._exact = {category: index for index, category in enumerate(categories)}
        keys = [self._get_loose_key(category) for category in categories]
        counts = Counter(keys)
        self._loose = {key: index for index, key in enumerate(keys) if counts[key] == 1}
        self._spellings = {get_category_key(category): index for category, index in self._exact.items()}

    def find_index(self, value: str) -> int | None:
        """Return the index of the category that `value` spells, or None if it is none of them."""
        index = self._exact.get(value, self._spellings.get(get_category_key(value)))
        return self._loose.get(self._get_loose_key(value)) if index is None else index

    @staticmethod
    def _get_loose_key(value: str) -> str:
        """Return a key that equal numbers share, since a DataFrame converts the category `01` to 1, or 1.0."""
        key = get_name_key(value)
        return repr(float(key)) if re.fullmatch(r"[-+]?\d+(\.\d*)?", key) else key
