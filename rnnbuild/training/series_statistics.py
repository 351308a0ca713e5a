"""Statistics of a forecast's targets in each group. None depends on a column's unit or offset."""

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.spec.defaults import SeriesStatistics
from rnnbuild.utils.arrays import Array

MIN_MAGNITUDE_RATIO = 4
MIN_BOUND_FRACTION = 0.1  # Of the values, that equal the minimum or the maximum.
MIN_BOUND_COUNT = 5
MAX_INTERMITTENT_CORRELATION = 0.5
MEDIAN_BLOCK_ROWS = 16
MIN_SKEW = 0.3


def describe_series(training: Examples, encoding: Encoding) -> SeriesStatistics:
    """Return the statistics that select a forecast's default `loss`, `relative` and `scaling`."""
    groups, _ = _split_groups(training)
    deviations = np.array([_compute_deviations(values) for values in groups.values()])
    largest = np.maximum(deviations.max(axis=0), [target.scale for target in encoding.targets])
    too_small = (deviations > 0) & (MIN_MAGNITUDE_RATIO * deviations <= largest)
    median_is_biased = False
    intermittent = []
    for index in range(len(encoding.targets)):
        columns = (_drop_missing(values[:, index]) for values in groups.values())
        series = [column for column in columns if len(column) and np.ptp(column)]
        bounded = [_is_often_at_bound(column) for column in series]
        median_is_biased = median_is_biased or any(bounded) or _has_skewed_noise(series)
        intermittent += [
            at_bound and _compute_autocorrelation(column) < MAX_INTERMITTENT_CORRELATION
            for at_bound, column in zip(bounded, series, strict=True)
        ]
    return SeriesStatistics(
        magnitudes_differ=len(groups) > 1 and bool(too_small.any()),
        median_is_biased=median_is_biased,
        intermittent=2 * sum(intermittent) > len(intermittent),
    )


def compute_group_scales(examples: Examples, training: Examples, encoding: Encoding) -> Array | None:
    """Return the deviation of each example's group as [examples, 1, targets], or None if training has one group.

    It is the larger of those in `examples` and in `training`, since a group can be nearly constant in either.
    """
    training_groups, _ = _split_groups(training)
    if len(training_groups) == 1:
        return None
    groups, group_indices = _split_groups(examples)
    deviations = np.array(
        [
            np.maximum(_compute_deviations(values), _compute_deviations(training_groups.get(name, values)))
            for name, values in groups.items()
        ]
    )
    scales = np.where(deviations > 0, deviations, [target.scale for target in encoding.targets])
    return scales.astype(np.float32)[group_indices, None]


def _split_groups(examples: Examples) -> tuple[dict[str, Array], Array]:
    """Return the target rows that each group's examples span, and the index of each example's group."""
    targets = examples.targets
    assert isinstance(targets, Ragged)
    names = examples.origins.get("group", np.zeros(len(examples), np.int8))
    is_first = np.concatenate([[True], names[1:] != names[:-1]])
    first_indices = np.flatnonzero(is_first)
    starts = np.minimum.reduceat(examples.inputs.starts, first_indices)
    stops = np.maximum.reduceat(targets.starts + targets.lengths, first_indices)
    runs: dict[str, list[Array]] = {}
    for name, start, stop in zip(names[first_indices], starts, stops, strict=True):
        runs.setdefault(name, []).append(targets.values[start:stop])
    indices = {name: index for index, name in enumerate(runs)}
    run_indices = np.array([indices[name] for name in names[first_indices]])
    return {name: np.concatenate(rows) for name, rows in runs.items()}, run_indices[is_first.cumsum() - 1]


def _drop_missing(column: Array) -> Array:
    return column[~np.isnan(column)].astype(np.float64)


def _compute_deviations(values: Array) -> Array:
    """Return each column's standard deviation, which is exactly 0 if the column is constant or empty."""
    return np.array([np.std(column - column[0]) if len(column) else 0.0 for column in map(_drop_missing, values.T)])


def _is_often_at_bound(column: Array) -> bool:
    count = max(np.sum(column == column.min()), np.sum(column == column.max()))
    return bool(count >= max(MIN_BOUND_FRACTION * len(column), MIN_BOUND_COUNT))


def _compute_autocorrelation(column: Array) -> float:
    centered = column - column.mean()
    return float(np.sum(centered[1:] * centered[:-1]) / np.sum(centered**2))


def _has_skewed_noise(series: list[Array]) -> bool:
    """Return whether values exceed their local median far more in one direction, in any series or in all together."""
    residuals = []
    for column in series:
        blocks = column[: len(column) - len(column) % MEDIAN_BLOCK_ROWS].reshape(-1, MEDIAN_BLOCK_ROWS)
        if len(blocks) and (differences := (blocks - np.median(blocks, axis=1, keepdims=True)).ravel()).any():
            residuals.append(differences / np.abs(differences).mean())
    samples = [*residuals, np.concatenate(residuals)] if residuals else []
    return any(abs(sample.mean()) > MIN_SKEW + 2 * sample.std() / np.sqrt(len(sample)) for sample in samples)
