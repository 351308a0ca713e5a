"""The initial values of a cell's weights."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from rnnbuild.graph.equations import Part, Weight
from rnnbuild.utils.arrays import Array

type Initializer = Callable[..., Any]


def create_initializer(weight: Weight, override: Initializer | None, rng: np.random.Generator) -> Initializer:
    """Return a Keras initialiser for `weight`: the user's `override`, or else the default of each gate."""

    def initialize_gates(shape: tuple[int, ...], dtype: str) -> Array:
        gates = [_initialize_gate(gate, weight.rows or 1, rng) for gate in weight.parts]
        return np.concatenate(gates, axis=1).reshape(shape).astype(dtype)

    if override is None:
        return initialize_gates
    initializer = _derive_seed(override, rng)
    if weight.rows is not None:
        return initializer

    def initialize_bias(shape: tuple[int, ...], dtype: str) -> Any:
        """Like Keras's `unit_forget_bias`, a bias that the cell sets takes precedence."""
        defaults = initialize_gates(shape, dtype)
        return keras.ops.where(defaults != 0, defaults, initializer(shape, dtype=dtype))

    return initialize_bias


def _derive_seed(initializer: Initializer, rng: np.random.Generator) -> Initializer:
    """Return a copy of an unseeded Keras initialiser with a seed from `rng`, and any other initialiser as it is.

    One instance returns the same values at every call, which would make both directions equal.
    """
    config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
    if "seed" not in config or config["seed"] is not None:
        return initializer
    return initializer.from_config(config | {"seed": int(rng.integers(2**31))})  # type: ignore[attr-defined]


def _initialize_gate(gate: Part, row_count: int, rng: np.random.Generator) -> Array:
    """Return the columns of one gate, so that each gate is orthogonal and its scale is independent of the others.

    `keras.initializers` has the same distributions, but would change the weights that a given seed produces.
    """
    shape = (row_count, gate.width)
    if gate.initial == "glorot":
        return rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))
    if gate.initial == "orthogonal":
        q, r = np.linalg.qr(rng.normal(size=(max(shape), min(shape))))
        q *= np.sign(np.diag(r))
        return q if q.shape == shape else q.T
    return np.full(shape, gate.initial)
