"""Stores the state that resuming needs in one file, which is replaced atomically."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.arrays import Array
from rnnbuild.utils.atomic_write import replace_file

MIN_SAVE_INTERVAL_SECONDS = 1.0
MAX_SAVE_TIME_FRACTION = 0.03  # Of the training time, that saving may take.


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_save_time = 0.0
        self._min_epoch_count = 0

    def protect_existing(self) -> int:
        """Skip saves until training reaches the epoch count of the existing file. Return that count."""
        with suppress(RnnbuildError):
            metadata, _ = self.load()
            self._min_epoch_count = _count_epochs(metadata)
        return self._min_epoch_count

    def save_if_due(self, metadata: dict[str, Any], arrays: list[Array]) -> None:
        """Save unless the last save was recent. The first is due at once, so that an unwritable path fails early."""
        start_time = time.monotonic()
        if start_time < self._next_save_time or _count_epochs(metadata) < self._min_epoch_count:
            return
        with replace_file(self.path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, np.array(json.dumps(metadata)), *arrays)
        duration = time.monotonic() - start_time
        self._next_save_time = start_time + max(MIN_SAVE_INTERVAL_SECONDS, duration / MAX_SAVE_TIME_FRACTION)

    def load(self) -> tuple[dict[str, Any], list[Array]]:
        """Return the `metadata` and the `arrays` of the last save."""
        try:
            with np.load(self.path, allow_pickle=False) as archive:
                metadata, *arrays = archive.values()
            return json.loads(metadata.item()), arrays
        except Exception as error:  # NumPy and zipfile raise many exception types for a corrupt file.
            raise RnnbuildError(f"{self.path} is corrupt: {error}. Delete it to restart training.") from None


def _count_epochs(metadata: dict[str, Any]) -> int:
    return len(metadata["outcome"]["history"])
