"""Compares the outputs of an export with those of the trained Keras network, on the run's sample."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rnnbuild.compiler.passes.floating_point import find_floating_nodes
from rnnbuild.compiler.synthetic_inputs import make_quiet_probes
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.sample import format_example_count
from rnnbuild.errors import RnnbuildError
from rnnbuild.export.agreement import Check, check_outputs, check_quiet_outputs
from rnnbuild.export.formats.base import (
    ExportContext,
    LoadedExport,
    Outputs,
    extract_outputs,
    merge_step_outputs,
    run_steps,
)
from rnnbuild.inference.keras_engine import get_input_spec
from rnnbuild.layers.outputs import compute_named_outputs
from rnnbuild.layers.traced import TracedFunction
from rnnbuild.model.heads.base import Metrics, flatten
from rnnbuild.model.heads.metrics import compute_standard_metrics
from rnnbuild.spec.task import TargetType
from rnnbuild.utils.arrays import ceil_div

BATCH_SIZE = 16
STREAMED_STEP_COUNT = 1000
QUIET_STEP_COUNT = 64
COUNTS_TOLERANCE = 0.02  # Integer sensor counts round the inputs, so their outputs are only approximately equal.
ACCURACY_TOLERANCE = 0.01  # The default of `edge.tolerance` for labels: an absolute loss of accuracy.
ERROR_TOLERANCE = 0.02  # The default otherwise: a relative increase of the perplexity or of the RMS error.
QUANTIZATION_ADVICE = (
    "Export in float; or train with `train.weight_decay`, a gated cell or a lower learning rate, which keep weights "
    "and states in a narrow range; or accept the loss with --tolerance."
)


class _EntryPointResult(NamedTuple):
    description: str
    outputs: dict[int, Outputs]  # By the index of the example in the sample.
    tolerance: float


class Verifier:
    """Runs the trained network once, and then verifies any number of exports against it."""

    def __init__(self, context: ExportContext) -> None:
        network, sample = context.network, context.verification_sample
        self._context = context
        self._head = context.head
        self._sample = sample
        self._scored_examples = sample.scored
        self._network_function = TracedFunction(
            lambda inputs: compute_named_outputs(network, inputs, None), [get_input_spec(network, 1)], network.weights
        )
        self._examples = _split_examples(sample)
        self._expected = [self._run_trained_model(example) for example in self._examples]
        self.trained_metrics = self._compute_metrics(self._expected, self._scored_examples)

    def verify(self, loaded: LoadedExport, path: str, quantized: bool) -> dict[str, Any]:
        """Return the measurements of the export for the manifest. Raise if it does not match the trained network."""
        outputs, latency_ms = self._time_examples(loaded)
        difference = self._compute_difference(outputs, self._expected)
        metrics = self._compute_metrics(outputs, self._scored_examples)
        if quantized:
            description = format_example_count(self._sample.scored_count, self._sample.scored_split)
            self._require_small_loss(path, self.trained_metrics, metrics, self._scored_examples, description)
            self._require_agreement(loaded, path, outputs)
        else:
            _require_close(f"{path} differs from the trained model", difference, self._head.tolerance)
        for result in self._run_other_entry_points(loaded):
            expected = [outputs[index] for index in result.outputs]
            _require_close(
                f"{path}, {result.description}, differs from its output for one complete example",
                self._compute_difference(list(result.outputs.values()), expected),
                result.tolerance,
            )
        loaded.run_self_test()
        return {"metrics": metrics, "largest_difference": difference, "latency_ms": latency_ms} | loaded.interface

    def _time_examples(self, loaded: LoadedExport) -> tuple[list[Outputs], float]:
        """Return the export's outputs for each example, and its median latency in milliseconds."""
        loaded.run_one(self._examples[0])  # The first call initialises the runtime.
        outputs, durations = [], []
        for example in self._examples:
            start_time = time.perf_counter()
            outputs.append(loaded.run_one(example))
            durations.append(time.perf_counter() - start_time)
        return outputs, 1000 * float(np.median(durations))

    def _run_other_entry_points(self, loaded: LoadedExport) -> Iterator[_EntryPointResult]:
        """Yield the outputs of each entry point besides `run_one`, for some or all of the examples."""
        lengths, tolerance = self._sample.inputs.lengths, self._head.tolerance
        if run_batch := loaded.run_batch:
            batches = np.array_split(np.arange(len(lengths)), ceil_div(len(lengths), BATCH_SIZE))
            batched = (outputs for indices in batches for outputs in run_batch(self._sample[indices]))
            yield _EntryPointResult("in a batch", dict(enumerate(batched)), tolerance)
        if stepper := loaded.stepper:
            non_empty = np.flatnonzero(lengths)
            example_count = np.searchsorted(lengths[non_empty].cumsum(), STREAMED_STEP_COUNT) + 1
            streamed = {
                index: merge_step_outputs(run_steps(stepper, self._examples[index]), self._head.task)
                for index in non_empty[:example_count].tolist()
            }
            yield _EntryPointResult("through `step`", streamed, tolerance)
        if run_counts := loaded.run_counts:
            count_outputs = dict(enumerate(map(run_counts, self._examples)))
            yield _EntryPointResult("with sensor counts as input", count_outputs, COUNTS_TOLERANCE)

    def _require_small_loss(
        self, path: str, trained: Metrics, quantized: Metrics, examples: Examples, description: str
    ) -> None:
        """Raise if the `quantized` metrics on `examples` are worse than the `trained` ones by over the tolerance."""
        task = self._head.task
        if task.has_labels:
            metric = "accuracy"
            loss = trained[metric] - quantized[metric]
            # One changed label is always allowed, since rounding can decide a near tie.
            default_tolerance = max(ACCURACY_TOLERANCE, 1 / len(flatten(examples.targets)))
        else:
            is_squared_error = task.target_type is TargetType.NUMBER
            metric = "scaled_mse" if is_squared_error else "perplexity"
            ratio = quantized[metric] / max(trained[metric], 1e-12)
            loss = (math.sqrt(ratio) if is_squared_error else ratio) - 1
            default_tolerance = ERROR_TOLERANCE
        tolerance = self._context.spec.edge.tolerance
        if tolerance is None:
            tolerance = default_tolerance
        if not loss <= tolerance + 1e-9:  # Also true for NaN.
            raise RnnbuildError(
                f"Quantising {path} takes its {metric} from {trained[metric]:.4f} to {quantized[metric]:.4f} on "
                f"{description}. That is a loss of {loss:.3f}, where {tolerance:.3g} is allowed, so nothing was "
                f"exported. {QUANTIZATION_ADVICE}"
            )

    def _require_agreement(self, loaded: LoadedExport, path: str, outputs: list[Outputs]) -> None:
        """Compare individual outputs, since a metric hides a rare label and errors that cancel."""
        head = self._head
        default_tolerance = ACCURACY_TOLERANCE if head.task.has_labels else ERROR_TOLERANCE
        # A tolerance above its default relaxes every limit by the same factor.
        limit_factor = max(1.0, (self._context.spec.edge.tolerance or 0) / default_tolerance)
        checks = [
            *check_outputs(head, extract_outputs(outputs, head), extract_outputs(self._expected, head)),
            *self._check_quiet_signals(loaded),
        ]
        worst = max(checks, key=lambda check: check.ratio)
        if worst.ratio > limit_factor:
            raise RnnbuildError(
                f"Quantising {path} {worst.description}. The limit is {worst.limit * limit_factor:.3g}, so nothing "
                f"was exported. {QUANTIZATION_ADVICE}"
            )
        if head.task.has_labels and worst.ratio > 1:  # The scored examples may be too few to measure the loss.
            trained = self._compute_metrics(self._expected, self._sample)
            quantized = self._compute_metrics(outputs, self._sample)
            description = f"all {len(self._sample):,} examples of the run's sample"
            self._require_small_loss(path, trained, quantized, self._sample, description)

    def _check_quiet_signals(self, loaded: LoadedExport) -> Iterator[Check]:
        """Yield a check on signals near the training mean, if the model divides by a value that it computes.

        Integer inputs have a fixed resolution, which a cell that normalises them can magnify without bound.
        """
        head, program = self._head, self._context.program
        if head.encoding.has_numbers and find_floating_nodes(program):
            step_count = program.input.window or min(int(self._sample.inputs.lengths.max()), QUIET_STEP_COUNT)
            signals = make_quiet_probes(program, step_count)
            probes = _split_examples(Examples(Ragged.from_sequences(list(signals), np.float32)))
            actual = [loaded.run_one(probe) for probe in probes]
            expected = [self._run_trained_model(probe) for probe in probes]
            yield check_quiet_outputs(head, extract_outputs(actual, head), extract_outputs(expected, head))

    def _run_trained_model(self, example: Examples) -> Outputs:
        names = sorted(self._network_function.concrete.structured_outputs)
        batches = self._network_function(example.inputs.to_padded())
        return {name: batch[0] for name, batch in zip(names, batches, strict=True)}

    def _compute_metrics(self, outputs: list[Outputs], examples: Examples) -> Metrics:
        """Return the metrics on `examples`, whose outputs are the first of `outputs`."""
        main_outputs = extract_outputs(outputs[: len(examples)], self._head)
        predictions = self._head.collect_predictions(main_outputs, examples)
        head_metrics = self._head.compute_metrics(predictions, examples)
        return head_metrics | compute_standard_metrics(self._head, predictions, examples)

    def _compute_difference(self, actual: list[Outputs], expected: list[Outputs]) -> float:
        """Return the largest difference of the main output, or the relative one of `log_probability` if it is more."""
        head = self._head
        differences = [head.compute_difference(extract_outputs(actual, head), extract_outputs(expected, head))]
        if "log_probability" in actual[0]:
            actual_values = np.array([outputs["log_probability"] for outputs in actual])
            expected_values = np.array([outputs["log_probability"] for outputs in expected])
            relative_errors = np.abs(actual_values - expected_values) / np.maximum(np.abs(expected_values), 1)
            differences.append(float(relative_errors.max()))
        return float(np.max(differences))  # Unlike the built-in `max`, this propagates NaN.


def _require_close(problem: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:  # Also true for NaN.
        raise RnnbuildError(
            f"{problem} by {difference:.2g}, where {tolerance:g} is allowed, so nothing was exported. A state that "
            "grows or is chaotic magnifies rounding errors: try a gated cell, `layer_norm` or a lower learning rate."
        )


def _split_examples(examples: Examples) -> list[Examples]:
    """Return each example as a batch of one."""
    return [examples[np.array([index])] for index in range(len(examples))]
