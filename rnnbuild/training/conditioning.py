"""Amplifies, in the first layer's initial weights, small differences between columns that predict the target.

Columns are standardised independently, so the difference of two correlated columns stays small, and gradient descent
would need far more steps than training has to learn it.
"""

from typing import TYPE_CHECKING

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.graph import nodes
from rnnbuild.training.separability import count_numeric_columns, scale_sequences
from rnnbuild.utils.arrays import Array

if TYPE_CHECKING:
    from rnnbuild.layers import Network

MAX_COLUMNS = 256
MAX_EXAMPLES, MAX_VALUES = 2000, 2_000_000
MAX_CLASSES = 256
# Deviations along a principal axis of the scaled columns. Below the minimum there is only float32 rounding.
MIN_DEVIATION, MAX_DEVIATION = 1e-5, 0.1
MIN_CORRELATION = 0.1
MIN_Z_SCORE = 6


def compute_input_gain(training: Examples, encoding: Encoding) -> Array | None:
    """Return the matrix that whitens the informative axes of low variance, or None if the numeric columns have none."""
    column_count = count_numeric_columns(encoding)
    if not 1 < column_count <= MAX_COLUMNS:
        return None
    order = np.random.default_rng(0).permutation(len(training))[:MAX_EXAMPLES]
    indices = order[: np.searchsorted(training.inputs.lengths[order].cumsum(), MAX_VALUES // column_count) + 1]
    sequences = list(scale_sequences(training.inputs[indices], encoding))
    all_rows = np.concatenate(sequences)
    variances, axes = np.linalg.eigh(all_rows.T @ all_rows / len(all_rows))
    is_minor = (variances > MIN_DEVIATION**2) & (variances < MAX_DEVIATION**2)
    if not is_minor.any():
        return None
    deviations, axes = np.sqrt(variances[is_minor]), axes[:, is_minor]
    projections = [sequence @ axes / deviations for sequence in sequences]
    assert training.targets is not None
    targets = training.targets[indices]
    if isinstance(targets, Ragged):
        targets = np.concatenate([tags[: len(rows)] for tags, rows in zip(targets, projections, strict=True)])
        summaries = [np.concatenate(projections), np.abs(np.concatenate(projections))]
    else:
        summaries = [*np.stack([[rows.mean(axis=0), rows[-1], rows.std(axis=0)] for rows in projections], axis=1)]
    if targets.ndim == 1:
        targets = targets[:, None] == np.argsort(-np.bincount(targets))[:MAX_CLASSES]
    targets = _standardize_columns(targets)
    correlations = np.abs([_standardize_columns(summary).T @ targets for summary in summaries]).max(axis=(0, 2))
    # Amplifying an axis of noise would increase overfitting, and reduce the precision of quantised weights.
    informative = correlations > max(MIN_CORRELATION, MIN_Z_SCORE / np.sqrt(len(targets)))
    if not informative.any():
        return None
    axes, gains = axes[:, informative], 1 / deviations[informative]
    return np.eye(column_count) + (axes * (gains - 1)) @ axes.T


def apply_input_gain(network: Network, gain: Array) -> None:
    """Multiply `gain` into each matrix that reads the network's input, whose numeric columns come first."""
    layer = network.recurrent_layers[0]
    matmuls = (node for node in layer.equations.nodes if node.op is nodes.Op.MATMUL)
    input_matrices = {node.name for node in matmuls if node.args[0].reads_buffer(nodes.Buffer.INPUT)}
    for weight, variable in zip(layer.equations.weights * layer.directions, layer.cell_weights, strict=True):
        if weight.name in input_matrices:
            matrices = variable.numpy().reshape(network.config.patch, -1, weight.width)
            matrices[:, : len(gain)] = gain @ matrices[:, : len(gain)]
            variable.assign(matrices.reshape(weight.shape))


def _standardize_columns(values: Array) -> Array:
    """Return columns of mean 0 and norm 1, whose dot products are correlations. A constant column becomes zeros."""
    centered = values - values.mean(axis=0, dtype=np.float64)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), np.finfo(float).tiny)
