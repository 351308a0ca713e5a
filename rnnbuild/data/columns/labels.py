"""Renames, merges and drops labels."""

import re
import unicodedata
from collections.abc import Mapping

import polars as pl

from rnnbuild.data.columns.frame import reject_rows
from rnnbuild.errors import suggest_name

# Excludes the joiners, which affect how an emoji or a Persian word is displayed.
INVISIBLE = "[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"


def count_values(values: pl.Series) -> dict[str, int]:
    """Return the count of each value, most frequent first."""
    # A log has long runs of one value, which are faster to count.
    counts = values.rle().struct.unnest().group_by("value", maintain_order=True).sum()
    return dict(counts.sort("len", descending=True, maintain_order=True).select("value", "len").iter_rows())


def normalize_names(names: pl.Series) -> pl.Series:
    """Return `names` in NFC, without the invisible characters that copying and pasting introduces."""

    def normalize_strings(values: pl.Series) -> pl.Series:
        return values.str.replace_all(INVISIBLE, "").str.normalize("NFC")

    distinct_names = pl.Series([*count_values(names)], dtype=pl.String)
    return names if (distinct_names == normalize_strings(distinct_names)).all() else normalize_strings(names)


def rename_label(label: str, rules: Mapping[str, str | None]) -> str | None:
    """Return the label's new name, or None to drop it. An exact rule has priority, then the first matching `*` rule."""
    if label in rules:
        return rules[label]
    for pattern, replacement in rules.items():
        if label and re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), label, re.DOTALL):
            return replacement
    return label


def describe_unused_rules(labels: pl.Series, rules: Mapping[str, str | None]) -> list[str]:
    """Return a warning for each of `rules` that matches none of `labels`."""
    distinct_labels = count_values(labels)
    return [
        f"`data.labels` has {rule!r}, which matches no training row. {suggest_name(rule, distinct_labels)}"
        for rule in rules
        if all(rename_label(label, {rule: None}) is not None for label in distinct_labels)
    ]


def apply_label_rules(frame: pl.DataFrame, column: str, rules: Mapping[str, str | None]) -> pl.DataFrame:
    """Return `frame` with the labels in `column` renamed. A dropped label becomes null."""
    frame = frame.with_columns(normalize_names(frame[column]))
    renames = {label: rename_label(label, rules) for label in count_values(frame[column])}
    if renames.get("") == "":
        reason = 'the label is empty. To drop such rows, set `labels: {"": null}`.'
        reject_rows(frame, frame[column] == "", column, reason)
    labels_by_key: dict[str, str] = {}
    for label, new_label in renames.items():
        # Single letters are exempt, since `a` and `A` can be two classes.
        if len(label) > 1 and new_label == label and label not in rules:
            variant = labels_by_key.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
            if variant != label:
                reason = (
                    f"{label!r} and {variant!r} differ only in letter case or width. "
                    "Merge or keep them in `data.labels`."
                )
                reject_rows(frame, frame[column] == label, column, reason)
    return frame.with_columns(frame[column].replace_strict(renames, return_dtype=pl.String)) if rules else frame
