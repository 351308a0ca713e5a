"""Runs a model without TensorFlow: the compiler's interpreter, with its scans on the fused kernels."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnbuild.compiler import ir
from rnnbuild.compiler.interpreter import Interpreter, Values
from rnnbuild.compiler.lowering import lower_layers
from rnnbuild.data.examples import Examples
from rnnbuild.inference import DEFER_JIT_VARIABLE
from rnnbuild.inference.batching import CACHE_FLOATS, has_shared_patches, split_model_batches
from rnnbuild.inference.engine import BatchChain, BatchResult, BatchRunner, Engine, TokenStepper
from rnnbuild.kernels.runtime.cores import count_usable_cores
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.heads import create_head
from rnnbuild.utils.arrays import Array, ceil_div

if TYPE_CHECKING:
    from rnnbuild.inference.kernel_scans import KernelScan

# Approximate costs, which decide whether compiling the kernels saves time.
JIT_SECONDS = 0.4
NUMPY_CALL_SECONDS = 3e-6
NUMPY_ELEMENT_SECONDS = 1e-9

MIN_WORKER_STEPS = 5000  # Enough to outweigh the cost of starting a thread.

_blas_limit_lock = threading.Lock()


class ProgramEngine(Engine):
    def __init__(self, config: ModelConfig, weights: Mapping[str, Array]) -> None:
        self.head = create_head(config.model, config.encoding)
        self._config = config
        self._weights = weights
        self._program = lower_layers(config, weights)
        first_scan_index = self._program.stages.index(self._program.scans[0])
        self._input_stages = self._program.stages[:first_scan_index]
        self._later_stages = self._program.stages[first_scan_index:]
        self._scores_targets = self._program.output.unit is ir.Unit.TOKEN_PROBABILITY
        if self._scores_targets:  # A logarithm of the softmax would underflow, so the logits are used.
            self._later_stages = self._later_stages[: -len(self._program.postprocessing)]

    def split_batches(self, examples: Examples) -> list[BatchChain]:
        """Return a chain for each thread if the job is large enough. Workers parallelise all stages."""
        thread_count = _get_thread_limit()
        is_large = examples.inputs.lengths.sum() >= MIN_WORKER_STEPS * thread_count
        worker_count = thread_count if is_large and not self._should_use_numpy(examples) else 1
        return split_model_batches(self._config, examples, worker_count)

    def count_workers(self, chain_count: int) -> int:
        thread_count = _get_thread_limit()
        return min(thread_count, chain_count) if 2 * chain_count > thread_count else 1

    @contextmanager
    def disable_inner_threads(self) -> Iterator[None]:
        from rnnbuild.kernels.runtime.thread_pool import disable_thread_pool

        with ExitStack() as stack:
            stack.enter_context(disable_thread_pool())
            # The limit is global. A second caller would later restore the first one's limit, and not the original.
            if _blas_limit_lock.acquire(blocking=False):
                stack.callback(_blas_limit_lock.release)
                stack.enter_context(_find_blas_libraries().limit(limits=1))
            yield

    def create_batch_runner(self, examples: Examples) -> BatchRunner:
        uses_numpy = self._should_use_numpy(examples)
        shares_patches = has_shared_patches(self._config, examples)
        thread_count = _get_thread_limit()

        def run_batch(indices: Array, states: Values | None) -> BatchResult:
            if uses_numpy:
                inputs, lengths, _ = examples.get_batch(indices)
                interpreter = Interpreter(self._program, inputs, lengths, states)
                interpreter.run_stages(self._input_stages + self._later_stages)
            else:
                interpreter = self._run_on_kernels(examples, indices, states, shares_patches, thread_count)
            outputs = interpreter.values[self._later_stages[-1].result]
            if self._scores_targets:
                targets = examples.get_batch(indices).targets
                assert targets is not None
                outputs = _compute_log_probabilities(outputs, targets)
            return BatchResult(outputs, interpreter.states if examples.is_contiguous else None)

        return run_batch

    def create_stepper(self) -> TokenStepper:
        """Return a stepper on LiteRT, which has far less overhead for a single token than the interpreter."""
        from rnnbuild.inference.litert_stepper import create_litert_stepper

        return create_litert_stepper(self._config, self._weights)

    @cached_property
    def _kernel_scans(self) -> dict[ir.Scan, KernelScan]:
        from rnnbuild.inference.kernel_scans import KernelScan

        return {scan: KernelScan(scan, self._program.arrays) for scan in self._program.scans}

    def _should_use_numpy(self, examples: Examples) -> bool:
        """Return whether compilation is deferred, and would take longer than running the scans in NumPy."""
        if os.environ.get(DEFER_JIT_VARIABLE) != "1":
            return False
        step_counts = ceil_div(examples.inputs.lengths, self._config.patch)
        chains = split_model_batches(self._config, examples)
        iteration_count = sum(step_counts[indices].max() for chain in chains for indices in chain)
        row_count = step_counts.sum() * self._config.runs_per_example
        nodes = [node for scan in self._program.scans for node in scan.nodes]
        call_seconds = iteration_count * len(nodes) * NUMPY_CALL_SECONDS
        element_seconds = row_count * sum(node.width for node in nodes) * NUMPY_ELEMENT_SECONDS
        return bool(call_seconds + element_seconds < JIT_SECONDS)

    def _run_on_kernels(
        self, examples: Examples, indices: Array, states: Values | None, shares_patches: bool, thread_count: int
    ) -> Interpreter:
        """Return the interpreter after it has run one batch. The input stages see each token or shared patch once."""
        row_indices = None
        if shares_patches:
            inputs, row_indices = examples.inputs[indices].split_unique_patches(self._config.patch)
            lengths = np.full(len(indices), row_indices.shape[1])
        else:
            inputs, lengths, _ = examples.get_batch(indices)
            if self._program.input.tokenizer:
                unique_ids, row_indices = np.unique(inputs, return_inverse=True)
                inputs = unique_ids[None]
        table = self._input_stages[-1].result

        def execute_scan(
            scan: ir.Scan, values: Values, arrays: Mapping[str, Array], step_counts: Array, initial_states: Values
        ) -> tuple[Array, Values]:
            scan_rows = row_indices if scan.cell and scan.cell.source is table else None
            return self._kernel_scans[scan].run_batch(values, step_counts, initial_states, scan_rows, thread_count)

        input_lengths = lengths if row_indices is None else np.array([inputs.shape[1]])
        interpreter = Interpreter(self._program, inputs, input_lengths, states, execute_scan)
        interpreter.run_stages(self._input_stages)
        if row_indices is not None:
            interpreter.lengths = lengths
        interpreter.run_stages(self._later_stages)
        return interpreter


def _get_thread_limit() -> int:
    """Return TensorFlow's intra-op limit if the process has set one, and otherwise the number of usable cores."""
    if sys.modules.get("tensorflow") is None:
        return count_usable_cores()
    import tensorflow as tf

    return tf.config.threading.get_intra_op_parallelism_threads() or count_usable_cores()


@cache
def _find_blas_libraries() -> Any:
    """Return a controller of the loaded BLAS libraries. Finding them takes milliseconds."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _compute_log_probabilities(logits: Array, targets: Array) -> Array:
    """Return the log-softmax of `logits` at each of `targets`. `logits` is overwritten."""
    rows = logits.reshape(targets.size, -1)
    log_probabilities = rows[np.arange(len(rows)), targets.ravel()]
    chunk_size = ceil_div(CACHE_FLOATS, rows.shape[1])
    with np.errstate(all="ignore"):  # The caller reports outputs that are not finite.
        for start in range(0, len(rows), chunk_size):
            chunk = rows[start : start + chunk_size]
            maxima = chunk.max(axis=1)
            chunk -= maxima[:, None]
            sums = np.exp(chunk, out=chunk).sum(axis=1)
            log_probabilities[start : start + chunk_size] -= maxima + np.log(sums)
    return log_probabilities.reshape(targets.shape)
