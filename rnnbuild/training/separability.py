"""Finds how the classes of a series differ, with a linear probe on summary statistics.

Jitter helps where classes differ by more than sensors do, and erases any smaller difference. It is therefore enabled
only if the probe separates every pair of classes under jitter: an inseparable pair may have a small difference.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.spec.defaults import DEFAULT_JITTER, ClassStatistics
from rnnbuild.utils.arrays import Array

MAX_COLUMNS = 64
MAX_CLASSES = 64  # The most frequent are tested.
MAX_EXAMPLES = 1500
MAX_STEPS = 4096  # Of one example.
FOLD_COUNT = 4
JITTER_SAMPLES = 4  # For each example.
MIN_JITTERED_ACCURACY = 0.65
MAX_ACCURACY_LOSS = 0.08
MIN_SEPARABLE_ACCURACY = 0.95
MIN_CREST_FACTOR = 4.5  # A peak in deviations. Normal noise of a thousand steps has 3.4.
MIN_CREST_RATIO = 1.25


class Moments(NamedTuple):
    """Of the scaled numeric columns. The first axis of each is the example."""

    means: Array  # [examples, 2, columns]: of each half of the sequence.
    covariances: Array  # [examples, 2, columns, columns]: of the values, and of their first differences.
    crest_factors: Array  # [examples, columns]: the largest distance from the mean, in deviations.


def probe_classes(training: Examples, encoding: Encoding) -> ClassStatistics:
    """Return the statistics that select the default jitter and pooling of a series classifier."""
    if not 0 < count_numeric_columns(encoding) <= MAX_COLUMNS:
        return ClassStatistics()
    rng = np.random.default_rng(0)
    results = [
        _probe_problem(_compute_moments(training.inputs[indices], encoding), labels, rng)
        for indices, labels in _sample_problems(training)
    ]
    if not results:
        return ClassStatistics()
    return ClassStatistics(
        tolerates_jitter=all(result.tolerates_jitter for result in results),
        separable=all(result.separable for result in results),
        brief_events=any(result.brief_events for result in results),
    )


def count_numeric_columns(encoding: Encoding) -> int:
    return sum(column.categories is None for column in encoding.features)


def scale_sequences(sequences: Ragged, encoding: Encoding) -> Iterator[Array]:
    """Yield the numeric columns of up to MAX_STEPS rows of each sequence, scaled as the network scales them."""
    numeric = {index: column for index, column in enumerate(encoding.features) if column.categories is None}
    offsets = np.array([column.mean for column in numeric.values()])
    factors = np.array([(not column.constant) / column.scale for column in numeric.values()])
    return ((sequence[:MAX_STEPS, list(numeric)] - offsets) * factors for sequence in sequences)


def _sample_problems(training: Examples) -> Iterator[tuple[Array, Array]]:
    """Yield example indices and their labels, sorted by label: once, or once for each multi-label column."""
    assert isinstance(training.targets, np.ndarray)
    columns = training.targets.reshape(len(training), -1).T[:MAX_CLASSES]
    for column in columns:
        labels, counts = np.unique(column, return_counts=True)
        tested = [labels[index] for index in np.argsort(-counts)[:MAX_CLASSES] if counts[index] >= FOLD_COUNT]
        if len(tested) > 1:
            limit = max(MAX_EXAMPLES // (len(tested) * len(columns)), 10 * FOLD_COUNT)
            members = [_subsample_evenly(np.flatnonzero(column == label), limit) for label in tested]
            yield np.concatenate(members), np.repeat(np.arange(len(members)), [*map(len, members)])


def _subsample_evenly(indices: Array, max_count: int) -> Array:
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), max_count)).astype(int)]


def _compute_moments(sequences: Ragged, encoding: Encoding) -> Moments:
    means, covariances, crest_factors = [], [], []
    for values in scale_sequences(sequences, encoding):
        halves = values[: (len(values) + 1) // 2], values[len(values) // 2 :]
        means.append([half.mean(axis=0) for half in halves])
        deviations = values - values.mean(axis=0), np.diff(values, axis=0)
        covariances.append([rows.T @ rows / len(values) for rows in deviations])
        crest_factors.append(np.abs(deviations[0]).max(axis=0) / (values.std(axis=0) + 1e-12))
    return Moments(np.array(means), np.array(covariances), np.array(crest_factors))


def _extract_features(moments: Moments, axes: Array, strength: float, rng: np.random.Generator) -> Array:
    """Return each example's means, and its log variances along `axes`, after the map of `apply_jitter`."""
    example_count, _, column_count = moments.means.shape
    mixing = rng.normal(0, strength / np.sqrt(column_count), (example_count, column_count, column_count))
    mixing += np.eye(column_count)
    means = moments.means @ mixing + rng.normal(0, strength, (example_count, 1, column_count))
    mixed_axes = (mixing @ axes)[:, None]
    variances = np.sum(mixed_axes * (moments.covariances @ mixed_axes), axis=2)
    return np.concatenate([means, np.log(np.abs(variances) + 1e-12)], axis=2).reshape(example_count, -1)


def _probe_problem(moments: Moments, labels: Array, rng: np.random.Generator) -> ClassStatistics:
    # The principal axes expose a small difference between columns that vary together.
    principal_axes = np.linalg.eigh(moments.covariances[:, 0].mean(axis=0))[1]
    axes = np.concatenate([np.eye(len(principal_axes)), principal_axes], axis=1)
    clean = _extract_features(moments, axes, 0.0, rng)[None]
    jittered = np.stack([_extract_features(moments, axes, DEFAULT_JITTER, rng) for _ in range(JITTER_SAMPLES)])
    clean_accuracy, jittered_accuracy = _cross_validate(clean, labels), _cross_validate(jittered, labels)
    counts = np.bincount(labels)
    # Over many small classes, some pair would fail by chance alone.
    sampling_error = np.sqrt(1 / counts + 1 / counts[:, None]) / 4
    pairs = np.triu_indices(len(counts), 1)
    required_accuracy = np.maximum(MIN_JITTERED_ACCURACY, clean_accuracy - MAX_ACCURACY_LOSS - sampling_error)
    tolerates_jitter = bool((jittered_accuracy >= required_accuracy)[pairs].all())
    crests = np.array([np.median(moments.crest_factors[labels == label], axis=0) for label in range(len(counts))])
    has_peaks = crests.max(axis=0) >= np.maximum(MIN_CREST_FACTOR, MIN_CREST_RATIO * crests.min(axis=0))
    return ClassStatistics(
        tolerates_jitter=tolerates_jitter,
        separable=bool((clean_accuracy[pairs] >= MIN_SEPARABLE_ACCURACY).all()),
        brief_events=not tolerates_jitter and bool(has_peaks.any()),
    )


def _cross_validate(features: Array, labels: Array) -> Array:
    """Return the balanced accuracy of linear discriminants on each pair of classes, as [classes, classes].

    `features` is [samples, examples, features]. Folds are contiguous, so that a group's windows stay together.
    """
    counts = np.bincount(labels)
    starts = counts.cumsum() - counts
    folds = (np.arange(len(labels)) - starts[labels]) * FOLD_COUNT // counts[labels]
    scores = np.zeros((*features.shape[:2], len(counts)))
    for fold in range(FOLD_COUNT):
        held_out = folds == fold
        weights, biases = _fit_discriminants(features[:, ~held_out], labels[~held_out])
        scores[:, held_out] = features[:, held_out] @ weights + biases
    true_scores = np.take_along_axis(scores, labels[None, :, None], axis=2)
    wins = np.mean(np.sign(true_scores - scores) + 1, axis=0) / 2
    recalls = np.add.reduceat(wins, starts) / counts[:, None]
    return (recalls + recalls.T) / 2


def _fit_discriminants(features: Array, labels: Array) -> tuple[Array, Array]:
    """Return the weights and biases of linear discriminant analysis with equal priors."""
    centroids = np.stack([features[:, labels == label].mean(axis=(0, 1)) for label in range(labels.max() + 1)])
    residuals = (features - centroids[labels]).reshape(-1, features.shape[2])
    covariance = residuals.T @ residuals / len(residuals)
    # The ridge is small, because the signal of interest lies along axes of low variance.
    covariance += np.diag(1e-7 * np.diag(covariance) + 1e-12)
    weights = np.linalg.solve(covariance, centroids.T)
    return weights, -np.sum(centroids.T * weights, axis=0) / 2
