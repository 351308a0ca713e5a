"""Writes each epoch's metrics for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rnnbuild.errors import RnnbuildError
from rnnbuild.utils.atomic_write import alias_directory

EpochLog = Callable[[dict[str, Any]], None]


@contextmanager
def open_tensorboard_log(directory: str) -> Iterator[EpochLog]:
    """Yield a function that writes one epoch's record. The directory is created at its first call."""
    if find_spec("tensorboard") is None:
        raise RnnbuildError("--tensorboard requires rnnbuild's `tensorboard` extra, or `pip install tensorboard`.")

    @cache
    def get_writer() -> Any:
        import tensorflow as tf  # Deferred, since workers must connect before TensorFlow initialises.

        location = directory
        if "://" not in directory:  # TensorFlow handles URLs itself.
            Path(directory).mkdir(parents=True, exist_ok=True)
            location = str(resources.enter_context(alias_directory(Path(directory))))
        writer = tf.summary.create_file_writer(location)
        resources.callback(writer.close)
        return writer

    def write_record(record: dict[str, Any]) -> None:
        import tensorflow as tf

        scalars = {f"train/{name}": record[name] for name in ("loss", "gradient_norm", "clipped", "seconds")}
        scalars |= {f"validation/{name}": value for name, value in record.get("validation", {}).items()}
        with get_writer().as_default(step=record["epoch"]):
            for name, value in scalars.items():
                tf.summary.scalar(name, value)

    with ExitStack() as resources:
        yield write_record
