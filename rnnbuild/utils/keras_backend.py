"""Checks that Keras runs, or will run, on TensorFlow."""

import json
import os
import sys
from pathlib import Path

from rnnbuild.errors import RnnbuildError


def check_keras_backend() -> None:
    """Raise RnnbuildError for another backend. Keras is not imported, since that backend may not be installed."""
    if keras := sys.modules.get("keras"):
        backend, source = keras.config.backend(), "Keras was already imported with"
    elif backend := os.environ.get("KERAS_BACKEND"):
        source = "KERAS_BACKEND is"
    else:
        config_file = Path(os.environ.get("KERAS_HOME") or "~/.keras", "keras.json")
        backend, source = _read_backend(config_file), f"{config_file} selects"
    if backend != "tensorflow":
        raise RnnbuildError(
            f"rnnbuild requires the 'tensorflow' backend of Keras, but {source} {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def _read_backend(config_file: Path) -> str:
    try:
        return json.loads(config_file.expanduser().read_bytes())["backend"]
    except OSError, ValueError, LookupError, TypeError, RuntimeError:
        return "tensorflow"  # Keras's default.
