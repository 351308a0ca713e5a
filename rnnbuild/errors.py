"""The exception for user errors, and helpers that format its messages."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches

logger = logging.getLogger("rnnbuild")  # Reports data that was dropped, imputed or skipped.


class RnnbuildError(ValueError):
    """A problem that the user can fix. The command line prints it without a traceback."""


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or lists the valid names if none is close."""
    names = {name.casefold(): name for name in valid_names}
    if matches := get_close_matches(unknown_name.casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Choose from {format_list(names.values())}."


def format_list(items: Iterable[object], max_items: int = 20) -> str:
    """Return the reprs of the first `max_items` items, separated by commas, and the count of the rest."""
    reprs = [repr(item) for item in items]
    text = ", ".join(reprs[:max_items])
    if len(reprs) > max_items:
        text += f" and {len(reprs) - max_items} more"
    return text
