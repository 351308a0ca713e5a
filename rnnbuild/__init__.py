"""Recurrent networks from a YAML spec: trained on fused CPU kernels, with verified exports.

Heavy libraries are imported inside each function, so that the command line starts quickly.
"""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.forks import check_fork_safety
from rnnbuild.utils.keras_backend import check_keras_backend
from rnnbuild.utils.tf_logging import set_default_log_level

if TYPE_CHECKING:
    import keras

    from rnnbuild.runs.exported import Exported
    from rnnbuild.runs.run import Run
    from rnnbuild.spec import SpecSource

__all__ = ["RnnbuildError", "build", "fit", "load", "tune"]


def fit(
    spec: SpecSource,
    out: str | os.PathLike[str] | None = None,
    *,
    settings: Iterable[str] = (),
    quiet: bool = False,
    resume: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
) -> Run | None:
    """Train a spec, given as a path or a dict, into `out` or a new directory under `./runs`. Return the run.

    Each of `settings` overrides one option, as in `"train.epochs=5"`. Under `TF_CONFIG`, all but the chief get None.
    """
    from rnnbuild.spec import load_spec

    settings = list(settings)
    loaded_spec = load_spec(spec, settings)
    _prepare_runtime()
    from rnnbuild.runs.fit import train_run
    from rnnbuild.runs.snapshots import read_spec_file

    spec_file = read_spec_file(Path(spec), settings, loaded_spec) if isinstance(spec, str | os.PathLike) else None
    log_directory = None if tensorboard is None else os.fspath(tensorboard)
    return train_run(loaded_spec, spec_file, None if out is None else Path(out), quiet, resume, log_directory)


def tune(
    spec: SpecSource,
    out: str | os.PathLike[str] | None = None,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    storage: str | None = None,
    settings: Iterable[str] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Search for a better spec. Return the path of the `best` one, the `metric`, and the `trials`, best first."""
    from rnnbuild.spec import load_spec

    loaded_spec = load_spec(spec, settings)
    spec_file = Path(spec) if isinstance(spec, str | os.PathLike) else None
    _prepare_runtime()
    from rnnbuild.training.tuning import search

    output_directory = Path(out or Path("tuning", spec_file.stem if spec_file else "spec"))
    return search.tune(loaded_spec, spec_file, output_directory, trials, minutes, storage, quiet)


def load(run: str | os.PathLike[str] | None = None, *, settings: Iterable[str] = ()) -> Run | Exported:
    """Return the run in a directory, the newest run that matches a spec, or by default the newest run under `./runs`.

    An exported `.tflite` file or SavedModel opens too, and can predict, evaluate, score and sample.
    `settings` describe the format of new files, as in `"data.encoding=utf-8"`.
    """
    _prepare_runtime()
    from rnnbuild.runs.exported import Exported, find_export
    from rnnbuild.runs.selection import open_run

    predictor = Exported(path) if (path := find_export(run)) else open_run(run)
    predictor.apply_read_settings(settings)
    return predictor


def build(spec: SpecSource) -> keras.Model:
    """Return the untrained model. The data is read, since it determines the vocabulary, the scaling and the labels."""
    from rnnbuild.spec import load_spec
    from rnnbuild.training.setup import prepare_training

    _prepare_runtime()
    return prepare_training(load_spec(spec)).build_network()


def _prepare_runtime() -> None:
    check_fork_safety()
    check_keras_backend()
    set_default_log_level()


def __getattr__(name: str) -> Any:
    """Return the public subpackage `name`, so that `import rnnbuild` suffices to use it."""
    if name in ("layers", "graph"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
