"""Reads and validates `metrics.json`."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from rnnbuild.runs.storage import describe_validation_error
from rnnbuild.utils.atomic_write import read_json

type Metrics = dict[str, float | None]


class _SplitScores(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    examples: int
    metrics: Metrics
    baseline: Metrics
    by_class: dict[str, Metrics] = {}
    by_group: dict[str, Metrics] = {}


class _UnscoredRun(BaseModel):
    """The fields of `TrainingResult`, which are written before scoring starts."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    ended: str
    steps: int
    seconds: float
    best_epoch: int
    history: list[dict[str, Any]]
    norms: list[list[float]]


class _ScoredRun(_UnscoredRun):
    scores: dict[str, _SplitScores]
    baseline: str
    findings: list[str] = []  # Format 1 has none.


def load_metrics(path: Path) -> dict[str, Any]:
    """Return the file's content. Raise ValueError for a key that is missing, invalid or unknown."""
    stored = read_json(path)
    try:
        (_ScoredRun if "scores" in stored else _UnscoredRun).model_validate(stored)
    except ValidationError as error:
        raise ValueError(f"{describe_validation_error(error)}.") from None
    return stored
