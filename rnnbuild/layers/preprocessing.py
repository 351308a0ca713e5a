"""The layers that convert a raw series to the input of the first recurrent layer, and outputs to the targets' units."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rnnbuild.data.encoding import Column
from rnnbuild.layers.augmentation import apply_jitter
from rnnbuild.layers.base import ConfiguredLayer, SequenceInputLayer, Shape
from rnnbuild.model.layers import (
    MIN_DIVISOR,
    MIN_WINDOW_SCALE,
    ForecastWindowConfig,
    PartialPatch,
    PatchConfig,
    ScalingConfig,
    UnscalingConfig,
)
from rnnbuild.utils.arrays import Array, ceil_div, round_up


class ForecastScaling(NamedTuple):
    """The tensors that convert a forecast's outputs to the targets' units. Each is [batch, 1, targets]."""

    offsets: tf.Tensor  # The scaled values that the outputs are added to.
    window_origins: tf.Tensor | None = None  # These two are None without `window_scaling`.
    window_scales: tf.Tensor | None = None


@keras.saving.register_keras_serializable("rnnbuild")
class Scaling(SequenceInputLayer[ScalingConfig]):
    """Returns the scaled features, with zeros at padded steps."""

    config_type = ScalingConfig

    def __init__(
        self, config: ScalingConfig, seed_generator: keras.random.SeedGenerator | None = None, **kwargs: Any
    ) -> None:
        super().__init__(config, "scaling", **kwargs)
        self.seed_generator = seed_generator or keras.random.SeedGenerator()

    def call(self, inputs: Sequence[Any], training: bool = False) -> tf.Tensor:
        return self.scale_rows(inputs[0], self.build_mask(*inputs), training)

    def scale_rows(self, rows: tf.Tensor, mask: tf.Tensor | None, training: bool) -> tf.Tensor:
        steps = scale_inputs(rows, self.config.features, self.config.features)
        if training and self.config.jitter:
            steps = apply_jitter(steps, self.config, self.seed_generator)
        return steps if mask is None else tf.where(mask[:, :, None], steps, 0.0)

    def compute_output_shape(self, inputs_shape: Sequence[Shape]) -> Shape:
        return *inputs_shape[0][:2], sum(column.width for column in self.config.features)


@keras.saving.register_keras_serializable("rnnbuild")
class ForecastWindow(SequenceInputLayer[ForecastWindowConfig]):
    """Returns the scaled window, and then the tensors of its `ForecastScaling`.

    The window is extended to a multiple of `patch_size` rows by repeating its first row. Unless `config.joint`, each
    target becomes an example, so the output has `batch * targets` examples.
    """

    config_type = ForecastWindowConfig

    def __init__(self, config: ForecastWindowConfig, patch_size: int = 1, **kwargs: Any) -> None:
        super().__init__(config, "forecast_window", **kwargs)
        self._patch_size = patch_size
        self._row_count = round_up(config.window, patch_size)

    def build_mask(self, inputs: tf.Tensor, lengths: tf.Tensor | None) -> None:
        return None

    def call(self, inputs: Sequence[Any]) -> tuple[tf.Tensor, ...]:
        steps, scaling = self.scale_window(*inputs)
        return steps, *(tensor for tensor in scaling if tensor is not None)

    def scale_window(self, rows: tf.Tensor, lengths: tf.Tensor | None) -> tuple[tf.Tensor, ForecastScaling]:
        """Return the scaled window, and the scaling that `Unscaling` inverts."""
        config, row_count = self.config, self._row_count
        window = self._select_window(rows, lengths)
        targets, origins, scales = config.targets, None, None
        if config.window_scaling:
            window, origins, scales = self._normalize_window(window)
            targets = _remove_global_scaling(targets)
        history = scale_inputs(window, targets, config.features)
        offsets = history[:, -1:] if config.relative else tf.zeros_like(history[:, -1:])
        covariates = [scale_inputs(window, config.covariates, config.features)] if config.covariates else []
        if config.joint or len(targets) == 1:
            history -= offsets
        else:
            by_target = tf.reshape(tf.transpose(history, (0, 2, 1)), (-1, row_count))
            history = (by_target - tf.reshape(offsets, (-1, 1)))[:, :, None]
            covariates = [
                tf.reshape(tf.tile(values, (1, len(targets), 1)), (-1, row_count, values.shape[2]))
                for values in covariates
            ]
        return tf.concat([history, *covariates], axis=-1), ForecastScaling(offsets, origins, scales)

    def compute_output_shape(self, inputs_shape: Sequence[Shape]) -> tuple[Shape, ...]:
        config, batch_size = self.config, inputs_shape[0][0]
        target_count = len(config.targets)
        run_count = 1 if config.joint else target_count
        width = target_count // run_count + sum(column.width for column in config.covariates)
        scaling_shapes = [(batch_size, 1, target_count)] * (3 if config.window_scaling else 1)
        return (batch_size and batch_size * run_count, self._row_count, width), *scaling_shapes

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"patch_size": self._patch_size}

    def _select_window(self, rows: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
        """Return the last rows of each series. The first row of a short series is repeated before the others."""
        offsets_from_end = np.maximum(np.arange(-self._row_count, 0, dtype=np.int32), -self.config.window)
        if lengths is not None:
            return tf.gather(rows, tf.maximum(lengths[:, None] + offsets_from_end, 0), batch_dims=1)
        if rows.shape[1] == self.config.window == self._row_count:
            return rows
        return tf.gather(rows, tf.maximum(tf.shape(rows)[1] + offsets_from_end, 0), axis=1)

    def _normalize_window(self, window: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the window with `(value - origin) / scale` for each target that varies, the origins and the scales.

        The scale is the mean absolute deviation from the origin. The last row is subtracted before any other
        arithmetic, so that a constant window gives exact zeros and a large level costs no precision.
        """
        config = self.config
        names = [feature.name for feature in config.features]
        is_normalized = np.zeros(len(names), np.float32)
        min_scales = np.ones(len(names), np.float32)
        columns = [names.index(target.name) for target in config.targets]
        for column, target in zip(columns, config.targets, strict=True):
            if not target.constant:
                is_normalized[column] = 1
                min_scales[column] = max(MIN_WINDOW_SCALE * target.scale, MIN_DIVISOR)

        origins = window[:, -1:] * is_normalized
        deviations = window - origins
        if not config.relative:
            means = tf.reduce_mean(deviations, axis=1, keepdims=True) * is_normalized
            deviations, origins = deviations - means, origins + means
        scales = tf.maximum(tf.reduce_mean(tf.abs(deviations), axis=1, keepdims=True) * is_normalized, min_scales)
        return deviations / scales, tf.gather(origins, columns, axis=2), tf.gather(scales, columns, axis=2)


@keras.saving.register_keras_serializable("rnnbuild")
class Patching(ConfiguredLayer[PatchConfig]):
    """Returns `join_patches` of its input."""

    config_type = PatchConfig

    def __init__(self, config: PatchConfig, **kwargs: Any) -> None:
        super().__init__(config, "patching", **kwargs)

    def call(self, steps: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return join_patches(steps, mask, self.config)[0]

    def compute_mask(self, steps: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | None:
        return None if mask is None else mask[:, :: self.config.size]

    def compute_output_shape(self, steps_shape: Any) -> Shape:
        batch_size, step_count, width = steps_shape
        return batch_size, step_count and ceil_div(step_count, self.config.size), width * self.config.size


@keras.saving.register_keras_serializable("rnnbuild")
class Unscaling(ConfiguredLayer[UnscalingConfig]):
    """Returns its input in the targets' units. With the tensors of a `ForecastScaling`: [batch, horizon, targets]."""

    config_type = UnscalingConfig

    def __init__(self, config: UnscalingConfig, **kwargs: Any) -> None:
        super().__init__(config, "unscaling", **kwargs)

    def call(self, values: tf.Tensor, scaling: Sequence[Any] | None = None, training: bool = False) -> tf.Tensor:
        targets = self.config.targets
        values = self._unscale_forecast(values, *scaling) if scaling else unscale_targets(values, targets)
        # A clamped prediction has no gradient, so training could never raise it again.
        return values if training else clamp_non_negative(values, targets)

    def compute_output_shape(self, values_shape: Shape, scaling_shape: Sequence[Shape] | None = None) -> Shape:
        return (scaling_shape[0][0], self.config.horizon, len(self.config.targets)) if scaling_shape else values_shape

    def _unscale_forecast(
        self, values: tf.Tensor, offsets: tf.Tensor, origins: tf.Tensor | None = None, scales: tf.Tensor | None = None
    ) -> tf.Tensor:
        targets = self.config.targets
        by_target = tf.reshape(values, (-1, len(targets), self.config.horizon))
        values = tf.transpose(by_target, (0, 2, 1)) + offsets
        if scales is None:
            return unscale_targets(values, targets)
        return unscale_targets(values, _remove_global_scaling(targets)) * scales + origins


def scale_inputs(rows: tf.Tensor, columns: Sequence[Column], input_columns: Sequence[Column]) -> tf.Tensor:
    """Return the numeric `columns` standardised, followed by the categorical ones one-hot encoded.

    `input_columns` describes the last axis of `rows`. A column that was constant in training gives zeros, since the
    weights that read it are untrained.
    """
    index_by_name = {column.name: index for index, column in enumerate(input_columns)}
    blocks = []
    if numeric_columns := [column for column in columns if column.categories is None]:
        indices = [index_by_name[column.name] for column in numeric_columns]
        numbers = rows if indices == list(range(len(input_columns))) else tf.gather(rows, indices, axis=2)
        factors = np.array([0 if column.constant else 1 / column.scale for column in numeric_columns], np.float32)
        means = np.array([column.mean for column in numeric_columns], np.float32)
        blocks.append(_map_columns(lambda flat, mean, factor: (flat - mean) * factor, numbers, means, factors))
    for column in columns:
        if column.categories is not None:
            categories = tf.gather(rows, [index_by_name[column.name]], axis=2)
            blocks.append(tf.cast(tf.equal(categories, np.arange(column.width, dtype=np.float32)), tf.float32))
    return tf.concat(blocks, axis=-1)


def unscale_targets(values: tf.Tensor, targets: Sequence[Column]) -> tf.Tensor:
    """Return `values * scale + mean` for each of `targets`, which are the last axis."""
    scales = np.array([target.scale for target in targets], np.float32)
    means = np.array([target.mean for target in targets], np.float32)
    return _map_columns(lambda flat, scale, mean: flat * scale + mean, values, scales, means)


def clamp_non_negative(values: tf.Tensor, targets: Sequence[Column]) -> tf.Tensor:
    """Return `values` with the negative predictions of non-negative `targets` replaced by zero."""
    is_non_negative = [target.non_negative for target in targets]
    if not any(is_non_negative):
        return values
    lower_bounds = np.where(is_non_negative, 0, np.finfo(np.float32).min).astype(np.float32)
    return _map_columns(tf.maximum, values, lower_bounds)


def join_patches(steps: tf.Tensor, mask: tf.Tensor | None, config: PatchConfig) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Return each `config.size` steps concatenated, as `PartialPatch` describes, and the mask of those patches.

    Padding must follow the valid steps, and contain zeros.
    """
    size, width = config.size, steps.shape[2]
    length = steps.shape[1] or tf.shape(steps)[1]
    patch_count = ceil_div(length, size)
    overlaps_first = config.partial is PartialPatch.OVERLAP_FIRST
    if mask is None and isinstance(length, int) and length % size == 0:
        rows = steps
    elif config.partial is PartialPatch.ZEROS:
        rows = tf.pad(steps, [[0, 0], [0, -length % size], [0, 0]])
    elif mask is not None:
        lengths = tf.reduce_sum(tf.cast(mask, tf.int32), axis=1, keepdims=True)
        first_shifted = (lengths - 1) // size * size
        if overlaps_first:
            first_shifted = tf.minimum(first_shifted, size)
        indices = tf.range(patch_count * size)
        indices -= tf.cast(indices >= first_shifted, tf.int32) * (-lengths % size)
        rows = tf.gather(steps, tf.clip_by_value(indices, 0, length - 1), batch_dims=1)
    else:  # Slices copy faster than a gather, so only the overlapping patch is gathered.
        start = tf.minimum(length - size, 0) if overlaps_first else length - size
        overlapping = tf.gather(steps, tf.maximum(start + tf.range(size), 0), axis=1)
        other_row_count = (patch_count - 1) * size
        if overlaps_first:
            rows = tf.concat([overlapping, steps[:, length - other_row_count :]], axis=1)
        else:
            rows = tf.concat([steps[:, :other_row_count], overlapping], axis=1)
    patches = tf.reshape(rows, (tf.shape(steps)[0], patch_count, size * width))
    return patches, None if mask is None else mask[:, ::size]


def _remove_global_scaling(targets: Sequence[Column]) -> list[Column]:
    """Return `targets` with mean 0 and scale 1 where window scaling applies, which excludes constant ones."""
    return [target if target.constant else replace(target, mean=0.0, scale=1.0) for target in targets]


def _map_columns(function: Callable[..., tf.Tensor], values: tf.Tensor, *constants: Array) -> tf.Tensor:
    """Return `function(values, *constants)`, where each constant has one element for each column of `values`.

    Each example is flattened first, since TensorFlow broadcasts slowly along a short axis.
    """
    if len(values.shape) == 2:
        return function(values, *constants)
    step_count, width = values.shape[1] or tf.shape(values)[1], len(constants[0])
    tiled_constants = [tf.tile(constant, [step_count]) for constant in constants]
    flat = function(tf.reshape(values, (-1, step_count * width)), *tiled_constants)
    return tf.reshape(flat, (-1, step_count, width))
