"""Selects a few examples that cover a split: every label, the extremes of every column, and every group."""

import numpy as np

from rnnbuild.data.encoding import Encoding
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.utils.arrays import Array

MAX_EXAMPLES = 600
MAX_STEPS = 50_000
MAX_VALUES = 500_000
FIRST_OF_LABEL_BUDGET_FACTOR = 10  # One example of each label may exceed those budgets by this factor.
EXAMPLES_PER_LABEL = 10
MAX_GROUPS = 100
RANDOM_EXAMPLES = 200
CHUNK_VALUES = 1_000_000  # Bounds the temporary arrays, and the examples whose statistics are computed.


def select_covering_indices(examples: Examples, encoding: Encoding) -> Array:
    """Return indices of `examples` in descending order of priority, up to the budgets."""
    order, lengths = np.random.default_rng(0).permutation(len(examples)), examples.inputs.lengths
    label_indices, label_ranks = _rank_by_label(examples, encoding, order)
    first_of_label = _drop_duplicates(label_indices[label_ranks == 0])
    candidates = [first_of_label, np.array([lengths.argmax(), lengths.argmin()])]
    if encoding.features:
        candidates += [_find_extreme_examples(examples.inputs), _find_extreme_statistics(examples.inputs[order], order)]
    if encoding.targets and isinstance(examples.targets, np.ndarray):
        targets = examples.targets
        candidates += [np.nan_to_num(sign * targets, nan=-np.inf).argmax(axis=0) for sign in (-1, 1)]
    if (groups := examples.origins.get("group")) is not None:
        candidates.append(order[np.sort(np.unique(groups[order], return_index=True)[1])[:MAX_GROUPS]])
    # Round-robin, so that every kind of example is represented when a budget is reached early.
    others = _interleave_arrays([*candidates[1:], label_indices[label_ranks > 0], order[:RANDOM_EXAMPLES]])
    indices = _drop_duplicates(np.concatenate([first_of_label, others]))

    step_budget = min(MAX_STEPS, MAX_VALUES // max(len(encoding.features), 1))
    positions = np.arange(len(indices))
    factors = np.where(positions < len(first_of_label), FIRST_OF_LABEL_BUDGET_FACTOR, 1)
    earlier_steps = lengths[indices].cumsum() - lengths[indices]
    return indices[(earlier_steps < factors * step_budget) & (positions < factors * MAX_EXAMPLES)]


def get_feature_ranges(inputs: Ragged) -> Array:
    """Return [2, features]: the minimum and the maximum of each feature."""
    return np.take_along_axis(inputs.values, _find_extreme_rows(inputs), axis=0)


def _rank_by_label(examples: Examples, encoding: Encoding, order: Array) -> tuple[Array, Array]:
    """Return the indices of up to `EXAMPLES_PER_LABEL` examples of each label, and their ranks within the label."""
    targets = examples.targets
    if not encoding.labels or targets is None:
        return np.zeros(0, int), np.zeros(0, int)
    if isinstance(targets, Ragged):
        positions, labels = np.repeat(np.arange(len(order)), targets.lengths[order]), targets[order].flatten()
    elif encoding.yes_or_no:
        positions, labels = np.nonzero(targets[order] > 0.5)
    else:
        positions, labels = np.arange(len(order)), targets[order]
    labels, positions = np.divmod(np.unique(labels.astype(np.int64) * len(order) + positions), len(order))
    ranks = np.arange(len(labels)) - np.searchsorted(labels, labels)
    selected = np.flatnonzero(ranks < EXAMPLES_PER_LABEL)
    selected = selected[np.argsort(ranks[selected], kind="stable")]
    return order[positions[selected]], ranks[selected]


def _find_extreme_rows(inputs: Ragged) -> Array:
    """Return [2, features]: the rows of `inputs.values` that have each feature's minimum and maximum."""
    # `values` can also contain the rows of other splits.
    row_count, feature_count = inputs.values.shape
    boundaries = np.bincount(inputs.starts, minlength=row_count + 1)
    boundaries -= np.bincount(inputs.starts + inputs.lengths, minlength=row_count + 1)
    rows = np.flatnonzero(boundaries.cumsum())
    chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * feature_count // CHUNK_VALUES))
    minimum_rows, maximum_rows = [], []
    for chunk in chunks:
        values = inputs.values[chunk]
        minimum_rows.append(chunk[values.argmin(axis=0)])
        maximum_rows.append(chunk[values.argmax(axis=0)])
    columns = np.arange(feature_count)
    minima, maxima = np.array(minimum_rows), np.array(maximum_rows)
    return np.stack(
        [
            minima[inputs.values[minima, columns].argmin(axis=0), columns],
            maxima[inputs.values[maxima, columns].argmax(axis=0), columns],
        ]
    )


def _find_extreme_examples(inputs: Ragged) -> Array:
    """Return, for each extreme row, the index of the example in which it comes latest."""
    by_end = np.argsort(inputs.starts + inputs.lengths, kind="stable")
    ends = (inputs.starts + inputs.lengths)[by_end]
    return by_end[np.searchsorted(ends, _find_extreme_rows(inputs).T.ravel(), side="right")]


def _find_extreme_statistics(inputs: Ragged, indices: Array) -> Array:
    """Return the `indices` of the examples with a feature's extreme mean or variance, which drive states furthest."""
    count = np.searchsorted(inputs.lengths.cumsum() * inputs.values.shape[1], CHUNK_VALUES) + 1
    nonempty = np.flatnonzero(inputs.lengths[:count])
    values, lengths = inputs[nonempty].flatten().astype(np.float64), inputs.lengths[nonempty]
    starts = lengths.cumsum() - lengths
    means = np.add.reduceat(values, starts) / lengths[:, None]
    variances = np.add.reduceat(np.square(values - means.repeat(lengths, axis=0)), starts) / lengths[:, None]
    extremes = [find(statistic, axis=0) for statistic in (means, variances) for find in (np.argmin, np.argmax)]
    return indices[nonempty[np.stack(extremes, axis=1).ravel()]]


def _interleave_arrays(arrays: list[Array]) -> Array:
    positions = np.concatenate([np.arange(len(array)) for array in arrays])
    return np.concatenate(arrays)[np.argsort(positions, kind="stable")]


def _drop_duplicates(indices: Array) -> Array:
    return indices[np.sort(np.unique(indices, return_index=True)[1])]
