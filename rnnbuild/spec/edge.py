"""The `edge` section."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rnnbuild.spec.data import Steps
from rnnbuild.utils.options import Count, Options, ValidationIssue

SIZE = r"^(\d+\.?\d*) ?(?:([kKmM])i?)?[bB]?$"
Size = Count | Annotated[str, Field(pattern=SIZE, title="a size such as `64 KiB`")]
MAX_STREAM_STATES = 64


def _parse_quotient(value: Any) -> Any:
    """Return the value of a string such as `1/16384`. Anything else is left for the validation of a number."""
    if not isinstance(value, str) or "/" not in value:
        return value
    numerator, _, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator)
    except ValueError, ZeroDivisionError:
        return value


Quotient = Annotated[str, Field(pattern=r"^[^/]+/[^/]+$", title="a quotient such as `1/16384`")]
Number = Annotated[float, BeforeValidator(_parse_quotient, json_schema_input_type=float | Quotient)]


class Edge(Options):
    """The target device. `rnnbuild export` can override each of these."""

    flash: Size | None = None
    """The flash budget, in bytes or with a unit. As on data sheets, a KB is 1,024 bytes."""
    ram: Size | None = None
    """The RAM budget, including the stack."""
    quantize: bool = False
    """Export TFLite, Micro and C with 8-bit weights, and plan the budgets for that."""
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """The maximum loss of score from quantisation. By default 0.01 of accuracy, or one example if that is more;
    or 0.02 of the error or perplexity. A larger value relaxes the limits on outputs by the same factor."""
    max_steps: Steps | None = None
    """The longest sequence that C and Micro allocate memory for, if the model cannot stream. By default the
    window, or the longest example rounded up to a multiple of 64."""
    input_scale: Number | dict[str, Number] | None = None
    """A sensor count represents `input_offset + count * input_scale`, in the units of the data. A number such as
    `1/16384`, or a mapping by column. The quantised C's functions for counts require it."""
    input_offset: Number | dict[str, Number] | None = None
    """The value at a count of 0. A number, or a mapping by column. By default 0."""
    stream_states: Annotated[int, Field(ge=2, le=MAX_STREAM_STATES)] | Literal["window"] | None = None
    """How `step` follows sliding windows: the number of staggered states, or `window` to store the rows and run
    the whole window for each output. By default, `export` selects the cheapest that keeps the held-out score."""
    stream_functions: list[Literal["step", "push"]] | None = None
    """Which of `model_step` and `model_push` a series model has in C. By default both, and RAM includes both."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        scales = self.input_scale.values() if isinstance(self.input_scale, dict) else [self.input_scale]
        if 0 in scales:
            yield ValidationIssue(("input_scale",), "must not be 0")
        if self.input_scale is None:
            yield from self.reject_ignored_options("without `input_scale`", "input_offset")

    @property
    def budgets(self) -> dict[str, int]:
        return {name: parse_bytes(size) for name in ("flash", "ram") if (size := getattr(self, name)) is not None}


def parse_bytes(size: int | str) -> int:
    match = re.match(SIZE, str(size))
    assert match
    return int(float(match[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[(match[2] or "").lower()])


def format_bytes(size: float) -> str:
    if size < 10_000:
        return f"{size:,.0f} B"
    return f"{size / (1 << 10):,.1f} KiB" if size < 10 << 20 else f"{size / (1 << 20):,.1f} MiB"
