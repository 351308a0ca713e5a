"""Limits on how far the outputs of a quantised export may be from those of the trained model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnbuild.model.heads import Head
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array

# Differences are in a probability, or in a value in training standard deviations.
MAX_DIFFERENCE = 0.25
MAX_MEAN_DIFFERENCE = 0.03
MAX_QUIET_DIFFERENCE = 0.05
MAX_CHANGED_TAG_FRACTION = 0.02
MAX_CHANGED_LABEL_FRACTION = 0.05
TIE_MARGIN = 0.02  # Between two probabilities. Rounding may decide such a label either way.
EXTREME_DEVIATIONS = 4  # Beyond this distance from the mean, a value's difference is relative to that distance.


class Check(NamedTuple):
    description: str  # Completes "Quantising model.c", with the measured value.
    measured: float
    limit: float

    @property
    def ratio(self) -> float:
        """The measured value divided by the limit. NaN counts as infinite."""
        return math.inf if math.isnan(self.measured) else self.measured / self.limit


def check_outputs(head: Head, actual: list[Array], expected: list[Array]) -> Iterator[Check]:
    """Yield the checks of the outputs `actual` against `expected`, which have one entry for each example."""
    if head.task.decoder:
        yield _check_tags(actual, expected, "")
    else:
        differences, output = _compute_differences(head, actual, expected), _describe_output(head)
        largest = differences.max()
        yield Check(f"changes {output} by {largest:.3g}", largest, MAX_DIFFERENCE)
        if head.task.target_type is not TargetType.NUMBER:
            differences = differences.max(axis=1)  # Most probabilities are near zero, and would dilute the mean.
        mean = differences.mean()
        yield Check(f"changes {output} by {mean:.3g} on average", mean, MAX_MEAN_DIFFERENCE)
    for label, changed_count, count in _count_changed_labels(head, actual, expected):
        description = f"changes {changed_count:,} of the trained model's {count:,} predictions of {label}"
        yield Check(description, changed_count, _compute_count_limit(count, MAX_CHANGED_LABEL_FRACTION))


def check_quiet_outputs(head: Head, actual: list[Array], expected: list[Array]) -> Check:
    """Return the check of the outputs for signals close to the training mean."""
    condition = " on a signal close to the training mean, whose rounding `layer_norm` or another division magnifies"
    if head.task.decoder:
        return _check_tags(actual, expected, condition)
    largest = _compute_differences(head, actual, expected).max()
    return Check(f"changes {_describe_output(head)} by {largest:.3g}{condition}", largest, MAX_QUIET_DIFFERENCE)


def _check_tags(actual: list[Array], expected: list[Array], condition: str) -> Check:
    changed = np.concatenate(actual) != np.concatenate(expected)
    limit = _compute_count_limit(len(changed), MAX_CHANGED_TAG_FRACTION)
    return Check(f"changes {changed.sum():,} of {len(changed):,} tags{condition}", changed.sum(), limit)


def _compute_count_limit(count: int, fraction: float) -> float:
    """Return how many of `count` predictions may change. The square root allows for sampling noise."""
    return math.sqrt(count) + fraction * count


def _describe_output(head: Head) -> str:
    is_number = head.task.target_type is TargetType.NUMBER
    return "a value, in training standard deviations," if is_number else "a probability"


def _compute_differences(head: Head, actual: list[Array], expected: list[Array]) -> Array:
    """Return the absolute difference of every output, in the unit of `MAX_DIFFERENCE`."""
    reference = np.stack(expected)
    differences = np.abs(np.stack(actual) - reference)
    if head.task.target_type is not TargetType.NUMBER:
        return differences
    means, scales = np.array([(target.mean, target.scale) for target in head.encoding.targets]).T
    differences = np.maximum(differences - 2 * np.spacing(np.abs(reference)), 0)
    return differences / np.maximum(scales, np.abs(reference - means) / EXTREME_DEVIATIONS)


def _count_changed_labels(head: Head, actual: list[Array], expected: list[Array]) -> Iterator[tuple[str, int, int]]:
    """Yield each label that the trained model predicts, how many of those predictions changed, and their count."""
    if not head.task.has_labels:
        return
    labels = [repr(label) for label in head.encoding.labels]
    if head.task.decoder:
        predicted = np.concatenate(expected)
        changed = np.concatenate(actual) != predicted
    elif head.task.target_type is TargetType.MULTI_LABEL:
        reference = np.stack(expected)
        is_positive = reference > 0.5
        changed = ((np.stack(actual) > 0.5) != is_positive) & (2 * np.abs(reference - 0.5) > TIE_MARGIN)
        label_indices = np.arange(len(labels))
        predicted = np.where(is_positive, label_indices, len(labels) + label_indices)
        labels += [f"not {label}" for label in labels]
    else:
        reference = np.stack(expected)
        predicted = reference.argmax(axis=1)
        replacements = reference[np.arange(len(reference)), np.stack(actual).argmax(axis=1)]
        changed = reference.max(axis=1) - replacements > TIE_MARGIN
    counts = np.bincount(predicted.ravel())
    changed_counts = np.bincount(predicted.ravel(), changed.ravel())
    for index in np.flatnonzero(counts):
        yield labels[index], int(changed_counts[index]), int(counts[index])
