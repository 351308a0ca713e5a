"""The Keras layers. Importing this package lets `keras.models.load_model` find them."""

from rnnbuild.utils.keras_backend import check_keras_backend

check_keras_backend()  # Before Keras is imported, which fails if the selected backend is not installed.

from rnnbuild.layers.network import Network  # noqa: E402
from rnnbuild.layers.recurrent import Recurrent  # noqa: E402

__all__ = ["Network", "Recurrent"]
