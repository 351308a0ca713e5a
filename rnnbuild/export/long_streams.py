"""Selects and verifies how `step` behaves after its first window. See `StreamPlan`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rnnbuild.compiler.lowering import plan_stream
from rnnbuild.compiler.stream_plan import MIN_STATE_COUNT, StreamPlan
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.formats.base import ExportContext, LoadedExport, run_steps
from rnnbuild.inference.keras_engine import KerasEngine
from rnnbuild.model.heads.metrics import compute_standard_metrics
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import Array

# How far the score of `step` may fall below that of sliding windows. The held-out score is itself an estimate, so
# half of this is the goal unless RAM is limited.
MAX_SCORE_LOSS = 0.02
MIN_SCALED_ERROR = 0.1  # A regression's loss is relative to its error, or to this many deviations if that is more.
STATE_COUNTS = (MIN_STATE_COUNT, 4)
# A model with an output at each step has no patches, so running its stored window is slower.
PER_STEP_STATE_COUNTS = (*STATE_COUNTS, 8, 16)
MAX_SCORED_WINDOWS = 4000
MAX_SCORED_ROWS = 500_000
VERIFIED_WINDOW_COUNT = 2.5
VERIFIED_OUTPUT_COUNT = 24


def select_stream_states(context: ExportContext) -> ExportContext:
    """Return `context` with the cheapest `edge.stream_states` that keeps the score of sliding windows on its sample.

    A value that the spec sets is checked and not changed.
    """
    edge, config = context.spec.edge, context.network.config
    if not context.program.is_streaming or context.program.stream_plan.window is None:
        return context
    if edge.stream_states is not None:
        loss = measure_score_loss(context, plan_stream(config, edge))
        if not loss <= MAX_SCORE_LOSS:  # Also true for NaN.
            raise RnnbuildError(
                f"With `edge.stream_states: {edge.stream_states}`, `step` scores {loss:.3f} below sliding windows, "
                f"where {MAX_SCORE_LOSS} is allowed, so nothing was exported. Raise it, or set it to `window`."
            )
        return context
    max_loss = MAX_SCORE_LOSS if "ram" in edge.budgets else MAX_SCORE_LOSS / 2
    for state_count in PER_STEP_STATE_COUNTS if context.task.predicts_each_step else STATE_COUNTS:
        spec = context.spec.override(edge={"stream_states": state_count})
        if measure_score_loss(context, plan_stream(config, spec.edge)) <= max_loss:
            return replace(context, spec=spec)
    return replace(context, spec=context.spec.override(edge={"stream_states": "window"}))


def measure_score_loss(context: ExportContext, plan: StreamPlan) -> float:
    """Return the accuracy that `step` loses against sliding windows, or the relative increase of its error.

    When a stream reaches the end of a window of the sample, `step` equals a full run of a suffix of that window.
    So the trained model is scored on suffixes, whose lengths are those of the plan.
    """
    assert plan.window
    sample = context.verification_sample.scored
    window_count = max(min(MAX_SCORED_WINDOWS, MAX_SCORED_ROWS // plan.window), len(sample))
    windows = sample[np.arange(window_count) % len(sample)]
    inputs = windows.inputs
    cycle_length = plan.period * plan.patch
    row_counts = cycle_length + 1 + np.random.default_rng(0).integers(cycle_length, size=window_count)
    lengths = np.minimum([plan.get_context_length(row_count) for row_count in row_counts], inputs.lengths)
    suffixes = Ragged(inputs.values, inputs.starts + inputs.lengths - lengths, lengths)
    engine = KerasEngine(context.network)
    is_regression = context.task.target_type is TargetType.NUMBER

    def compute_score(sequences: Ragged) -> float:
        predictions = engine.predict(Examples(sequences)).predictions
        if context.task.predicts_each_step:
            return float(np.mean(_get_last_values(predictions) == _get_last_values(windows.targets)))
        metrics = compute_standard_metrics(context.head, predictions, windows)
        return math.sqrt(metrics["scaled_mse"]) if is_regression else metrics["accuracy"]

    sliding_score, step_score = compute_score(inputs), compute_score(suffixes)
    if is_regression:
        return (step_score - sliding_score) / max(sliding_score, MIN_SCALED_ERROR)
    return sliding_score - step_score


def verify_long_stream(context: ExportContext, loaded: LoadedExport, path: str) -> None:
    """Raise unless, on a stream of several windows, `step` equals the full runs that the plan specifies."""
    plan, output_name = context.program.stream_plan, context.task.output_name
    if loaded.stepper is None or plan.window is None:
        return
    rows = context.sample.inputs.flatten()
    stream_length = math.ceil(VERIFIED_WINDOW_COUNT * plan.period) * plan.patch
    stream = rows[np.arange(stream_length) % len(rows)]
    step_outputs = run_steps(loaded.stepper, _make_example(stream))
    candidate_ends = np.arange(plan.window, stream_length) + 1
    ends = np.random.default_rng(0).permutation(candidate_ends)[:VERIFIED_OUTPUT_COUNT].tolist()
    actual = [step_outputs[end - 1][output_name] for end in ends]
    suffixes = [_make_example(stream[end - plan.get_context_length(end) : end]) for end in ends]
    expected = [loaded.run_one(suffix)[output_name] for suffix in suffixes]
    if context.task.decoder:  # One label may differ, since rounding can decide a near tie.
        mismatch_count = sum(label != labels[-1] for label, labels in zip(actual, expected, strict=True))
        difference, tolerance = mismatch_count / len(ends), 1 / VERIFIED_OUTPUT_COUNT
    else:
        difference, tolerance = context.head.compute_difference(actual, expected), context.head.tolerance
    if not difference <= tolerance:  # Also true for NaN.
        raise RnnbuildError(
            f"On a stream of {stream_length} rows, `step` of {path} differs from full runs of the latest rows "
            f"by {difference:.2g}, where {tolerance:.2g} is allowed, so nothing was exported."
        )


def _get_last_values(sequences: Any) -> Array:
    return sequences.values[sequences.starts + sequences.lengths - 1]


def _make_example(rows: Array) -> Examples:
    return Examples(Ragged.from_sequences([rows], np.float32))
