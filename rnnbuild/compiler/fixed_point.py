"""The number formats of a quantised program: 8-bit matrices, and 16-bit values in Q format."""

import math
from dataclasses import dataclass

import numpy as np

from rnnbuild.utils.arrays import Array

MAX_WEIGHT = 127
MAX_MULTIPLIER = 255
MULTIPLIER_BITS = 8
MAX_INT16 = 32767
MAX_COLUMN_SUM = 65535  # Of the weights' magnitudes, so that no input can overflow a 32-bit sum of products.
MIN_FRAC_BITS, MAX_FRAC_BITS = -14, 24
MIN_MAGNITUDE = 1e-9  # Replaces a magnitude of zero in a logarithm.


@dataclass(frozen=True)
class QuantizedMatrix:
    """The matrix `values * multipliers / 2**frac_bits`, with int8 values and a uint8 multiplier for each column.

    It can also be applied as `values * tensor_scale`, followed by `multipliers / 2**MULTIPLIER_BITS`.
    """

    values: Array
    multipliers: Array
    frac_bits: int
    sum_frac_bits: int = 0  # The Q format of the matmul's result between those two steps. Calibration sets it.

    @property
    def scales(self) -> Array:
        """The scale of each column."""
        return (self.multipliers * 2.0**-self.frac_bits).astype(np.float32)

    @property
    def tensor_scale(self) -> float:
        return 2.0 ** (MULTIPLIER_BITS - self.frac_bits)


def quantize_matrix(matrix: Array) -> QuantizedMatrix:
    magnitudes = np.abs(matrix, dtype=np.float64)
    max_rounding_sum = len(matrix) / 2
    min_scales = np.maximum(
        magnitudes.max(axis=0) / MAX_WEIGHT, magnitudes.sum(axis=0) / (MAX_COLUMN_SUM - max_rounding_sum)
    )
    frac_bits = math.floor(math.log2(MAX_MULTIPLIER / max(min_scales.max(), MIN_MAGNITUDE)))
    multipliers = np.clip(np.ceil(min_scales * 2.0**frac_bits), 1, MAX_MULTIPLIER)
    values = np.rint(matrix * 2.0**frac_bits / multipliers)
    return QuantizedMatrix(values.astype(np.int8), multipliers.astype(np.uint8), frac_bits)


def quantize_to_int16(values: Array, frac_bits: int) -> Array:
    """Return `values` rounded to `frac_bits` fractional bits, with saturation."""
    return np.clip(np.rint(np.ldexp(values, frac_bits)), -MAX_INT16, MAX_INT16).astype(np.int16)


def choose_frac_bits(max_magnitude: float) -> int:
    """Return the largest number of fractional bits with which `max_magnitude` fits in int16."""
    frac_bits = math.floor(math.log2(MAX_INT16 / max(max_magnitude, MIN_MAGNITUDE)))
    return min(max(frac_bits, MIN_FRAC_BITS), MAX_FRAC_BITS)
