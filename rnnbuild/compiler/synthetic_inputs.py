"""Synthetic inputs for a program: for self-tests, over the full range of the features, and near their means."""

import numpy as np

from rnnbuild.compiler.ir import ColumnInfo, Normalize, Program
from rnnbuild.data.text.tokenizer import SHAPE_COUNT, UNKNOWN_ID, Tokenizer
from rnnbuild.utils.arrays import Array

PROBE_COUNT = 96
MAX_PROBE_STEPS = 256
MAX_PROBE_VALUES = 4_000_000
WAVEFORM_COUNT = 6
# These are in training standard deviations.
ASSUMED_DEVIATIONS = 16  # A feature's range around its mean, where the run does not store one.
JOINT_DEVIATIONS = 4  # Features rarely reach their extremes together, and covering that would cost precision.
QUIET_DEVIATIONS = (0.03, 0.01, 0.003, 0.001, 0.0)
SELF_TEST_DEVIATIONS = 0.5
RELATIVE_SELF_TEST_DEVIATIONS = 0.005  # A series that is read as differences may change very slowly.


def generate_synthetic_input(program: Program, step_count: int) -> Array:
    """Return one sequence of ids or raw features for a self-test, since an export contains no training data."""
    rng = np.random.default_rng(0)
    if tokenizer := program.input.tokenizer:
        return _sample_token_ids(tokenizer, (step_count,), rng)
    is_relative = any(not stage.centered for stage in program.get_stages(Normalize))
    amplitude = RELATIVE_SELF_TEST_DEVIATIONS if is_relative else SELF_TEST_DEVIATIONS
    columns: list[Array] = []
    for feature in program.input.features:
        if feature.categories:
            columns.append(rng.integers(len(feature.categories), size=step_count))
        else:
            columns.append(feature.mean + feature.scale * rng.uniform(-amplitude, amplitude, step_count))
    return np.stack(columns, axis=1).astype(np.float32)


def make_range_probes(program: Program, step_count: int, feature_ranges: Array | None) -> Array:
    """Return a batch of random ids; or of steps, sines and noise that span `feature_ranges`, [2, features]."""
    rng, features = np.random.default_rng(0), program.input.features
    value_limit = MAX_PROBE_VALUES // (PROBE_COUNT * max(len(features), 1))
    step_count = max(1, min(step_count, MAX_PROBE_STEPS * program.patch_size, value_limit))
    if tokenizer := program.input.tokenizer:
        return _sample_token_ids(tokenizer, (PROBE_COUNT, step_count), rng)
    means, scales = np.array([(feature.mean, feature.scale) for feature in features]).T
    if feature_ranges is None:
        feature_ranges = means + np.array([[-1], [1]]) * ASSUMED_DEVIATIONS * scales
    joint_ranges = np.clip(feature_ranges, means - JOINT_DEVIATIONS * scales, means + JOINT_DEVIATIONS * scales)
    widest_first = np.argsort(-np.abs(feature_ranges - means).max(axis=0) / scales, kind="stable")

    probes = []
    for index in range(PROBE_COUNT):
        low, high = joint_ranges.copy()
        extreme = widest_first[index // WAVEFORM_COUNT % len(features)]
        low[extreme], high[extreme] = feature_ranges[:, extreme]
        probes.append(low + (high - low) * _make_waveform(index, step_count, len(features), rng))
    return _stack_probes(probes, features, rng)


def make_quiet_probes(program: Program, step_count: int) -> Array:
    """Return [probes, step_count, features]: signals within each of `QUIET_DEVIATIONS` of the features' means."""
    rng, features = np.random.default_rng(0), program.input.features
    means, scales = np.array([(feature.mean, feature.scale) for feature in features]).T
    probes = [
        means + amplitude * scales * (2 * _make_waveform(index, step_count, len(features), rng) - 1)
        for amplitude in QUIET_DEVIATIONS
        for index in range(WAVEFORM_COUNT)
    ]
    return _stack_probes(probes, features, rng)


def _sample_token_ids(tokenizer: Tokenizer, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    words = rng.integers(UNKNOWN_ID, len(tokenizer.vocabulary), shape)
    return (words * SHAPE_COUNT if tokenizer.suffixes else words).astype(np.int32)


def _make_waveform(index: int, step_count: int, feature_count: int, rng: np.random.Generator) -> Array:
    """Return [step_count, feature_count] values from 0 to 1. `index` selects the shape."""
    steps, corner = np.arange(step_count)[:, None], rng.integers(2, size=feature_count)
    match index % WAVEFORM_COUNT:
        case 0:
            return np.tile(corner, (step_count, 1))
        case 1:
            return np.tile(rng.random(feature_count), (step_count, 1))
        case 2:
            return np.where(steps < rng.integers(step_count), 1 - corner, corner)
        case 3:
            return rng.random((step_count, feature_count))
    period = np.exp(rng.uniform(np.log(2), np.log(4 * step_count)))
    return 0.5 + 0.5 * np.sin(2 * np.pi * (steps / period + rng.random(feature_count)))


def _stack_probes(probes: list[Array], features: list[ColumnInfo], rng: np.random.Generator) -> Array:
    """Return `probes` as one float32 batch, with one valid category in each categorical column of a probe."""
    batch = np.stack(probes).astype(np.float32)
    for index, feature in enumerate(features):
        if feature.categories:
            for probe in batch:
                probe[:, index] = rng.integers(len(feature.categories))
    return batch
