"""The `tune` section."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from rnnbuild.utils.options import Options, ValidationIssue


class Range(Options):
    """A numeric interval to search. Values are integers if the option requires that."""

    min: float
    """The lower bound."""
    max: float
    """The upper bound."""
    log: bool = False
    """Sample on a logarithmic scale."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        if self.min >= self.max:
            yield ValidationIssue(("max",), f"must be above `min` ({self.min:g})")
        if self.log and self.min <= 0:
            yield ValidationIssue(("min",), "must be above 0 with `log`")


Choice = str | float | bool | dict[str, Any] | list[str | float] | None
Space = dict[str, Annotated[list[Choice], Field(min_length=1)] | Range]
