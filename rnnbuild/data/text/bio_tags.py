"""BIO and BIOES tags, which mark spans of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

OUTSIDE = "O"
FORBIDDEN = -1e6


def is_span_scheme(tags: Sequence[str]) -> bool:
    return all(tag == OUTSIDE or _parse_tag(tag)[0] in "BIES" for tag in tags) and any(
        _parse_tag(t)[0] in "BI" for t in tags
    )


def build_allowed_transitions(tags: Sequence[str]) -> np.ndarray[Any, Any]:
    """Return whether each tag may follow each other. The last row and column are the sentence boundary."""
    if not is_span_scheme(tags):
        return np.ones((len(tags) + 1, len(tags) + 1), bool)
    parsed_tags = [*map(_parse_tag, tags), (OUTSIDE, "")]

    def is_allowed(before: tuple[str, str], after: tuple[str, str]) -> bool:
        continues = before[0] in "BI" and after[0] in "IE" and before[1] == after[1]
        must_continue = before[0] in "BI" and ("E", before[1]) in parsed_tags
        # With no B tag for its kind, a span can only open with I.
        needs_opening = after[0] in "IE" and ("B", after[1]) in parsed_tags
        return continues or not (must_continue or needs_opening)

    return np.array([[is_allowed(before, after) for after in parsed_tags] for before in parsed_tags])


def build_transition_penalties(tags: Sequence[str]) -> np.ndarray[Any, Any]:
    return np.where(build_allowed_transitions(tags), 0, FORBIDDEN).astype(np.float32)


def convert_to_iob2(tags: Sequence[str], is_first: Sequence[bool]) -> list[str]:
    """Return `tags` with a B tag at the start of each span, which the IOB1 scheme omits."""
    names = list(tags)
    for start, _, _ in extract_spans(names, is_first):
        if names[start].startswith("I-"):
            names[start] = f"B{names[start][1:]}"
    return names


def extract_spans(tags: Sequence[str], is_first: Sequence[bool]) -> set[tuple[int, int, str]]:
    """Return (start, stop, kind) of each span, as conlleval defines it. `is_first` marks where sentences begin."""
    spans, start, open_kind = set(), 0, None
    for position, (tag, starts_sentence) in enumerate(zip([*tags, OUTSIDE], [*is_first, True], strict=True)):
        prefix, kind = _parse_tag(tag)
        if open_kind is not None and (starts_sentence or prefix not in "IE" or kind != open_kind):
            spans.add((start, position, open_kind))
            open_kind = None
        if open_kind is None and prefix in "BIES":
            start, open_kind = position, kind
        if open_kind is not None and prefix in "ES":
            spans.add((start, position + 1, open_kind))
            open_kind = None
    return spans


def _parse_tag(tag: str) -> tuple[str, str]:
    return (tag[0], tag[2:]) if tag and tag[1:2] in ("", "-") else (OUTSIDE, "")
