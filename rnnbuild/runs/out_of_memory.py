"""Recognises allocation failures, and attaches the advice that fits the stage in which one occurs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure of Python or TensorFlow."""
    tensorflow = sys.modules.get("tensorflow")  # Importing it takes seconds, and if it is absent it raised nothing.
    error_types = (MemoryError, tensorflow.errors.ResourceExhaustedError) if tensorflow else MemoryError
    return isinstance(error, error_types)


@contextmanager
def add_memory_advice(advice: str) -> Iterator[None]:
    """Attach `advice` as a note to any allocation failure in the block."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(advice)
        raise
