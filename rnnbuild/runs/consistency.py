"""Checks that a run's files belong together. A file that was copied from another run is valid by itself."""

from typing import Any

import numpy as np

from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.text.examples import encode_token_lists
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.data.text.vocabulary import encode_batch
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from rnnbuild.spec.data import to_list
from rnnbuild.spec.task import OutputAxis, TargetType


def is_spec_consistent(spec: Spec, config: ModelConfig) -> bool:
    """Return whether `spec` and `config` agree on everything that determines how data is read."""
    return (
        spec.task.output_axis is config.task.output_axis
        and spec.task.has_labels == config.task.has_labels
        and spec.task.horizon == config.task.horizon
        and spec.data.window == config.window
        and to_list(spec.data.features) == [column.name for column in config.encoding.features]
    )


def is_sample_consistent(sample: Examples, config: ModelConfig) -> bool:
    """Return whether the inputs and targets of `sample` could have been encoded for `config`."""
    return _has_matching_inputs(sample, config) and _has_matching_targets(sample, config)


def _has_matching_inputs(sample: Examples, config: ModelConfig) -> bool:
    if tokenizer := config.encoding.tokenizer:
        return _has_matching_ids(sample, tokenizer)
    if config.window and sample.inputs.lengths.max() > config.window:
        return False
    return sample.inputs.values.shape[1:] == (len(config.encoding.features),)


def _has_matching_ids(sample: Examples, tokenizer: Tokenizer) -> bool:
    expects_token_lists = tokenizer.kind == "tagged"
    if not sample.texts or isinstance(sample.texts[0], str) == expects_token_lists:
        return False
    texts: list[Any] = sample.texts
    encoded = encode_token_lists(texts, tokenizer).inputs if expects_token_lists else encode_batch(tokenizer, texts)
    # A text with no tokens is stored as one unknown token.
    return all(np.array_equal(ids, stored) for ids, stored in zip(encoded, sample.inputs, strict=True) if len(ids))


def _has_matching_targets(sample: Examples, config: ModelConfig) -> bool:
    encoding, task, targets = config.encoding, config.task, sample.targets
    # A language model's sample has only the token that follows each text.
    expects_ragged = task.output_axis is not OutputAxis.SEQUENCE and task.target_type is not TargetType.TOKEN
    if isinstance(targets, Ragged) != expects_ragged:
        return False
    if isinstance(targets, Ragged):
        expected_lengths = sample.inputs.lengths if task.predicts_each_step else task.horizon
        if np.any(targets.lengths != expected_lengths):
            return False
        targets = targets.values
    columns = encoding.labels if task.target_type is TargetType.MULTI_LABEL else encoding.targets
    expected_shape = (len(columns),) if columns else ()
    training_labels = sample.labels[: len(encoding.labels) or None]
    return np.asarray(targets).shape[1:] == expected_shape and training_labels == encoding.labels
