"""Detects corrupt files in a run."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rnnbuild.runs.storage import SPEC
from rnnbuild.spec.data import SPLITS
from rnnbuild.spec.document import read_document
from rnnbuild.utils.atomic_write import compute_sha256


def compute_checksum(path: Path) -> str:
    """Return the checksum of a run's file, as the manifest stores it."""
    return compute_spec_checksum(read_document(path).content) if path.name == SPEC else compute_sha256(path)


def compute_spec_checksum(content: dict[str, Any]) -> str:
    """Return a SHA-256 of the options that predictions depend on. Paths and the `edge` section may change."""
    data = {name: value for name, value in content["data"].items() if name not in SPLITS}
    model = {name: value for name, value in content["model"].items() if name not in ("cell", "embedding")}
    return hashlib.sha256(json.dumps([data, model], sort_keys=True).encode()).hexdigest()
