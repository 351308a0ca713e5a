"""One update of the weights: merge the gradients, clip their global norm, apply the optimizer's rule, and average.

During training all weights are in one flat buffer. TensorFlow reads them from it, and one kernel updates it in place.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.kernels.codegen.layout import CACHE_LINE_FLOATS
from rnnbuild.kernels.codegen.target import get_host_target
from rnnbuild.kernels.ops.embedding_gradient import replace_rows
from rnnbuild.kernels.ops.optimizers import UPDATE_RULES, UpdateArguments, UpdateFactors, compile_update_kernel
from rnnbuild.kernels.runtime import buffers
from rnnbuild.kernels.runtime.thread_pool import acquire_thread_pool, run_work_items
from rnnbuild.layers.context import get_thread_limit
from rnnbuild.spec.train import Train
from rnnbuild.utils.arrays import Array, round_up

WARMUP_FRACTION = 0.03
MAX_WARMUP_STEPS = 200
AVERAGE_POWER = 9  # Step t has weight t**AVERAGE_POWER in the average, so about the last tenth of the steps dominates.
MIN_WEIGHTS_PER_THREAD = 200_000  # Fewer are updated in less time than waking a thread takes.
PAGE_FLOATS = 1024
ROW_SKEW_LINES = 5  # Offsets consecutive rows of `WeightUpdater.arrays`, so that they map to different cache sets.


class WeightUpdater:
    def __init__(self, variables: Sequence[keras.Variable], train: Train, total_steps: int) -> None:
        self.variables = list(variables)
        self.step_count = 0
        self._train = train
        self._total_steps = total_steps
        self._rule = UPDATE_RULES[train.optimizer or "adam"]
        self._kernel_address = compile_update_kernel(self._rule, train.average, get_host_target()).get_address("update")

        sizes = [round_up(math.prod(variable.shape), CACHE_LINE_FLOATS) for variable in variables]
        self._offsets = np.cumsum([0, *sizes]).tolist()
        float_count = self._offsets[-1]
        row_length = round_up(float_count + 1, PAGE_FLOATS) + ROW_SKEW_LINES * CACHE_LINE_FLOATS
        # The rows are the weights, each of their moments, and their average.
        self.arrays = buffers.allocate_aligned(1 + self._rule.moment_count + train.average, row_length)
        self.arrays.fill(0)
        self._output_row = self.arrays[-1] if train.average else self.arrays[0]
        for row in (self.arrays[0], self._output_row):
            for view, variable in zip(self._split_views(row), variables, strict=True):
                view[...] = variable.numpy()
        self.weights = self._split_views(self.arrays[0])

        self.gradient = buffers.allocate_aligned(float_count)
        self.gradient.fill(0)
        self._gradient_views = self._split_views(self.gradient)
        self._nonzero_rows: dict[int, Array] = {}  # By the index of each variable whose gradient is sparse.

        self._factors = np.zeros((2, len(UpdateFactors._fields)), np.float32)  # Without weight decay, and with it.
        self._thread_count = max(1, min(get_thread_limit(), float_count // MIN_WEIGHTS_PER_THREAD))
        self._work_items = list(self._partition_work())

    @property
    def progress(self) -> float:
        return self.step_count / self._total_steps

    def flatten_gradients(self, gradients: Sequence[tf.Tensor | tf.IndexedSlices]) -> list[tf.Tensor]:
        """Return the graph outputs that `load_gradients` accepts. The first is the dense gradients' squared norm."""
        outputs = []
        half_squared_norms = [tf.zeros(())]
        for index, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                self._nonzero_rows.setdefault(index, np.zeros(0, np.int64))
                outputs += [tf.cast(gradient.indices, tf.int64), gradient.values]
            else:
                outputs.append(gradient)
                half_squared_norms.append(tf.nn.l2_loss(gradient))
        return [2 * tf.add_n(half_squared_norms), *outputs]

    def load_gradients(self, outputs: Sequence[Array]) -> float:
        """Fill `gradient` from the `outputs` of `flatten_gradients`, summing repeated rows. Return its squared norm."""
        remaining = iter(outputs)
        squared_norm = float(next(remaining))
        for index, view in enumerate(self._gradient_views):
            if index in self._nonzero_rows:
                stale_rows = self._nonzero_rows[index]
                self._nonzero_rows[index] = next(remaining).copy()
                squared_norm += replace_rows(view, stale_rows, self._nonzero_rows[index], next(remaining))
            else:
                view[...] = next(remaining)
        return squared_norm

    def load_flat_gradient(self, gradient: Array) -> float:
        """Overwrite the whole gradient buffer with `gradient`. Return its squared norm."""
        self.gradient[...] = gradient
        self._nonzero_rows = {
            index: np.arange(len(self._gradient_views[index]), dtype=np.int64) for index in self._nonzero_rows
        }
        return float(np.einsum("i,i", gradient, gradient, dtype=np.float64))

    def apply_gradient(self, norm: float, scale: float = 1.0) -> None:
        """Update the weights by `scale * gradient`, whose norm is `norm`. If that is not finite, use zeros."""
        learning_rate = self._compute_learning_rate()
        if not math.isfinite(norm):
            self.gradient.fill(0)
        self.step_count += 1
        max_norm = self._train.clipnorm
        clip_factor = max_norm / norm if max_norm is not None and max_norm < norm < math.inf else 1.0
        step_size = learning_rate * self._rule.compute_bias_correction(self.step_count)
        average_weight = (AVERAGE_POWER + 1) / (self.step_count + AVERAGE_POWER)
        decay_factors = 1.0, 1 - learning_rate * (self._train.weight_decay or 0)
        for row, decay_factor in enumerate(decay_factors):
            self._factors[row] = UpdateFactors(clip_factor * scale, step_size, decay_factor, average_weight)
        with acquire_thread_pool(self._thread_count) as thread_pool:
            run_work_items(self._work_items, thread_pool)

    def assign_variables(self) -> None:
        """Copy the averaged weights to the Keras variables, or the latest weights if `train.average` is off."""
        for variable, view in zip(self.variables, self._split_views(self._output_row), strict=True):
            variable.assign(view.copy())

    def _partition_work(self) -> Iterator[tuple[int, ...]]:
        """Yield a kernel call for each thread and each run of variables with the same decay. Only matrices decay."""
        has_decay = [bool(self._train.weight_decay) and variable.ndim > 1 for variable in self.variables]
        row_length = self.arrays.shape[1]
        for decays, run in groupby(range(len(has_decay)), has_decay.__getitem__):
            indices = list(run)
            bounds = np.linspace(self._offsets[indices[0]], self._offsets[indices[-1] + 1], self._thread_count + 1)
            aligned_bounds = CACHE_LINE_FLOATS * (bounds // CACHE_LINE_FLOATS).astype(int)
            for start, stop in pairwise(aligned_bounds.tolist()):
                arguments = UpdateArguments(
                    element_count=stop - start,
                    slot_stride=row_length,
                    weights=self.arrays.ctypes.data + buffers.FLOAT_BYTES * start,
                    gradients=self.gradient.ctypes.data + buffers.FLOAT_BYTES * start,
                    factors=self._factors[int(decays)].ctypes.data,
                )
                yield self._kernel_address, *arguments

    def _compute_learning_rate(self) -> float:
        peak_rate = self._train.learning_rate
        assert peak_rate is not None
        if self._train.schedule == "constant":
            return peak_rate
        warmup_steps = min(int(WARMUP_FRACTION * self._total_steps), MAX_WARMUP_STEPS)
        if self.step_count < warmup_steps:
            return peak_rate * (self.step_count + 1) / (warmup_steps + 1)
        angle = math.pi * (self.step_count - warmup_steps) / (self._total_steps - warmup_steps)
        return peak_rate * (1 + math.cos(angle)) / 2

    def _split_views(self, buffer: Array) -> list[Array]:
        """Return a view of the flat `buffer` in the shape of each variable."""
        return [
            buffer[offset : offset + math.prod(variable.shape)].reshape(variable.shape)
            for offset, variable in zip(self._offsets, self.variables, strict=False)
        ]
