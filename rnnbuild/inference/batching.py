"""Sizes the batches of a model, so that memory is bounded for any number of examples."""

import math

import numpy as np

from rnnbuild.data.examples import Examples
from rnnbuild.inference.engine import BatchChain
from rnnbuild.model.config import ModelConfig
from rnnbuild.model.layers import PoolingConfig, RecurrentConfig
from rnnbuild.spec.task import OutputAxis
from rnnbuild.utils.arrays import ceil_div, round_up

MAX_BATCH_FLOATS = 4_000_000  # In the widest tensor of a batch.
MAX_BATCH_STEPS = 100_000
CACHE_FLOATS = 1 << 16  # A chunk of this size stays in the L2 cache between NumPy calls.


def split_model_batches(config: ModelConfig, examples: Examples, worker_count: int = 1) -> list[BatchChain]:
    """Return chains of batches, sized to give `worker_count` threads equal amounts of work."""
    step_count = min(MAX_BATCH_FLOATS // _count_step_floats(config), MAX_BATCH_STEPS)
    if config.horizon > 1 and config.window:  # A forecast's outputs can far outnumber its inputs.
        output_count = config.horizon * len(config.encoding.targets)
        step_count = min(step_count, config.window * MAX_BATCH_FLOATS // output_count)
    if worker_count > 1:
        total_steps = int(examples.inputs.lengths.sum())
        batch_count = round_up(ceil_div(total_steps, max(step_count, 1)), worker_count)
        step_count = min(step_count, ceil_div(total_steps, batch_count) + int(examples.inputs.lengths.max()))
    batches = examples.sort_into_batches(step_count)
    if not examples.is_contiguous:
        return [[indices] for indices in batches]
    streams = np.stack(batches)  # Each column is a contiguous part of the text. An index of -1 pads its end.
    groups = np.array_split(streams, min(worker_count, streams.shape[1]), axis=1)
    return [[indices for indices in group if indices.max() >= 0] for group in groups]


def has_shared_patches(config: ModelConfig, examples: Examples) -> bool:
    """Return whether windows overlap by complete patches, so that a patch need be scaled and multiplied only once."""
    if not (config.task.output_axis is OutputAxis.SEQUENCE and config.window and config.stride):
        return False
    if config.window % config.patch or (examples.inputs.lengths != config.window).any():
        return False
    return 2 * math.lcm(config.stride, config.patch) <= config.window


def _count_step_floats(config: ModelConfig) -> int:
    """Return the floats in the widest tensor that inference stores, for each token or input row."""
    recurrent_layers = config.get_layers(RecurrentConfig)
    widths = [config.input_width, *(layer.output_width for layer in recurrent_layers[:-1])]
    pooling = config.find_layer(PoolingConfig)
    if pooling is None:
        widths += [recurrent_layers[-1].output_width, *config.model.head.dense, config.output_width]
    elif pooling.kind == "attention" or recurrent_layers[-1].residual:  # The kernel does all other pooling.
        widths.append(recurrent_layers[-1].output_width)
    return ceil_div(max(widths) * config.runs_per_example, config.patch)
