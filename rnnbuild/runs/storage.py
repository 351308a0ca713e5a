"""The files of a run directory, and its manifest."""

from dataclasses import asdict, field
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic.dataclasses import dataclass

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.atomic_write import read_json, write_json

FORMAT_VERSION = 2
RUNS_DIRECTORY = Path("runs")
MANIFEST = "run.json"
SPEC = "spec.yaml"
MODEL = "model.keras"
METRICS = "metrics.json"
SAMPLE = "sample.npz"
REPORT = "report.html"
EXPORT = "export"


@dataclass(config={"extra": "forbid"})
class SpecSnapshot:
    """A spec file as it was when training started."""

    content: dict[str, Any]
    settings: list[str]  # The `--set` overrides.
    cell_digest: str | None  # Of the code in a custom cell's file.


@dataclass(config={"extra": "forbid"})
class Manifest:
    format: int
    finished: float  # A Unix timestamp.
    ended: str  # Why training stopped.
    spec_file: str | None
    data_digest: str
    # Format 1 has none of these.
    directory: str | None = None  # Where the run was written, which shows how its project has moved since.
    fingerprint: str | None = None  # Of the options, the cell's equations and the data.
    snapshot: SpecSnapshot | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # By file name.

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the manifest of a run. Raise RnnbuildError if it is missing, invalid or of a newer format."""
        path = directory / MANIFEST
        if not path.is_file():
            raise RnnbuildError(f"{directory} is not a run: it has no {MANIFEST}.")
        try:
            stored = read_json(path)
            if (version := stored["format"]) <= FORMAT_VERSION:
                return cls(**stored)
        except ValidationError as error:
            raise RnnbuildError(f"{path} is corrupt: {describe_validation_error(error):.200}.") from None
        except (ValueError, TypeError, KeyError) as error:
            raise RnnbuildError(f"{path} is corrupt: {error!s:.200}.") from None
        raise RnnbuildError(
            f"{directory} has format {version}, and this rnnbuild reads up to {FORMAT_VERSION}. Upgrade it."
        )

    def write_file(self, directory: Path) -> None:
        write_json(directory / MANIFEST, asdict(self))


def describe_validation_error(error: ValidationError) -> str:
    """Return a clause that names the first key of a stored file that is unknown, missing or invalid."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"it has the unknown key {key!r}"
    return f"it has no valid {key or 'content'}"
