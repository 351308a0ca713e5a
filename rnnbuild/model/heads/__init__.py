"""Each head's metrics, baseline and prediction records, in NumPy. Its `Task` selects the layers and the loss."""

from importlib import import_module

from rnnbuild.data.encoding import Encoding
from rnnbuild.model.heads.base import Head
from rnnbuild.spec.model import ModelOptions

__all__ = ["Head", "create_head"]


def create_head(model: ModelOptions, encoding: Encoding) -> Head:
    """Return the head from the module of this package that is named after `model.head.type`."""
    module = import_module(f"{__name__}.{model.head.type}")
    return module.create_head(encoding, model.head.get_task(encoding.yes_or_no))
