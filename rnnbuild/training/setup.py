"""Reads the data, resolves the defaults that depend on it, and builds the untrained network.

`rnnbuild check` uses this module, so only building the network imports TensorFlow.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnbuild.data.dataset import Dataset, load_dataset
from rnnbuild.data.encoding import Encoding
from rnnbuild.data.text.bio_tags import is_span_scheme
from rnnbuild.data.validation import validate_dataset
from rnnbuild.errors import RnnbuildError, suggest_name
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from rnnbuild.spec.data import SPLITS
from rnnbuild.spec.defaults import ClassStatistics, DataStatistics, SeriesStatistics, apply_model_defaults
from rnnbuild.spec.files import compute_files_digest
from rnnbuild.spec.task import OutputAxis
from rnnbuild.training.conditioning import apply_input_gain, compute_input_gain
from rnnbuild.training.pretrained import load_pretrained
from rnnbuild.training.separability import probe_classes
from rnnbuild.training.series_statistics import describe_series
from rnnbuild.utils.arrays import Array
from rnnbuild.utils.memory import require_memory

if TYPE_CHECKING:
    from rnnbuild.layers import Network

FLOAT_BYTES = 4
FORECAST_COPIES = 2.5  # Scoring holds all forecasts of a split, a copy for each group, and the current batches.


@dataclass
class TrainingSetup:
    spec: Spec  # With every default resolved.
    dataset: Dataset
    config: ModelConfig
    vectors: dict[int, Array]  # The pretrained embedding of each token id that has one.
    input_gain: Array | None = None
    _digests: dict[str, str] = field(default_factory=dict)

    @cached_property
    def findings(self) -> list[str]:
        """The warnings about the data that `check` and `fit` print."""
        return validate_dataset(self.dataset)

    def build_network(self) -> Network:
        """Return a new, untrained network."""
        from rnnbuild.layers import Network

        network = Network(self.config, self.spec.train.seed)
        if self.vectors and network.tokens:
            table = network.tokens.embedding.numpy()
            pretrained_rows = np.stack(list(self.vectors.values()))
            table *= pretrained_rows.std() / table.std()  # Random rows start at the same scale.
            table[list(self.vectors)] = pretrained_rows
            network.tokens.embedding.assign(table)
        if self.input_gain is not None:
            apply_input_gain(network, self.input_gain)
        return network

    def get_data_digest(self, split: str) -> str:
        """Return the digest of the files of `split` as of the first call, since they may change during training."""
        if split not in self._digests:
            self._digests[split] = compute_files_digest(self.spec.data.get_paths(split))
        return self._digests[split]

    def compute_fingerprint(self, splits: Sequence[str] = SPLITS, salt: str = "") -> str:
        """Return a hash of `salt` and of everything that determines the trained model. File paths are excluded."""
        path_options: Any = {"data": set(SPLITS), "model": {"cell": True, "embedding": {"vectors"}}}
        options = self.spec.model_dump_json(exclude=path_options | {"edge": True, "tune": True})
        split_rules = [repr(getattr(self.spec.data, split)) for split in splits if not self.spec.data.get_paths(split)]
        cells = [equations.to_json() for equations in self.config.cells]
        vectors_digest = hashlib.sha256(b"".join(vector.tobytes() for vector in self.vectors.values())).hexdigest()
        data_digests = [self.get_data_digest(split) for split in splits]
        tokenizer = self.config.encoding.tokenizer
        if tokenizer and self.vectors:  # The vocabulary then includes words from the vector file.
            salt += json.dumps(tokenizer.vocabulary)
        components = [options, split_rules, cells, vectors_digest, data_digests, salt]
        return hashlib.sha256(json.dumps(components).encode()).hexdigest()[:16]


def prepare_training(spec: Spec, dataset: Dataset | None = None) -> TrainingSetup:
    """Return the setup for training `spec` on `dataset`, which by default is loaded from the spec's files."""
    dataset = dataset or load_dataset(spec)
    _reject_ineffective_options(spec, dataset.encoding)
    extended_dataset, vectors = load_pretrained(dataset)
    has_horizon = spec.task.output_axis is OutputAxis.HORIZON
    # The gain would amplify jitter too. It applies to standardised columns, which a forecast window does not produce.
    can_amplify = not spec.model.jitter and not has_horizon
    input_gain = compute_input_gain(dataset.splits["train"], dataset.encoding) if can_amplify else None
    # The defaults depend on the vocabulary of the training texts, without the words that the vectors add.
    spec = apply_model_defaults(dataset.spec, _compute_statistics(dataset, vectors, input_gain))
    config = ModelConfig.from_spec(spec, extended_dataset.encoding)
    _require_batch_memory(config, spec.train.batch_size or 1, extended_dataset)
    if has_horizon:
        _require_forecast_memory(config, extended_dataset)
    return TrainingSetup(spec, extended_dataset, config, vectors, input_gain)


def _reject_ineffective_options(spec: Spec, encoding: Encoding) -> None:
    """Raise RnnbuildError for an option that has no effect on data with this `encoding`."""
    if isinstance(spec.train.class_weight, dict):
        for label in spec.train.class_weight:
            if label not in encoding.labels:
                suggestion = suggest_name(label, encoding.labels)
                raise RnnbuildError(f"`train.class_weight` has the unknown label {label!r}. {suggestion}")
    task = spec.task
    if task.output_axis is OutputAxis.HORIZON and task.joint_targets and len(encoding.targets) == 1:
        raise RnnbuildError("`model.head.joint` has no effect with one target.")
    if spec.model.jitter and not encoding.has_numbers:
        raise RnnbuildError("`model.jitter` has no effect where every feature is a category.")


def _compute_statistics(dataset: Dataset, vectors: dict[int, Array], input_gain: Array | None) -> DataStatistics:
    encoding, task = dataset.encoding, dataset.spec.task
    training, validation = dataset.splits["train"], dataset.splits.get("validation")
    classifies_series = task.has_labels and task.output_axis is OutputAxis.SEQUENCE and not encoding.tokenizer
    has_horizon = task.output_axis is OutputAxis.HORIZON
    return DataStatistics(
        examples=len(training),
        steps=int(training.inputs.lengths.sum()),
        longest=max(int(examples.inputs.lengths.max(initial=1)) for examples in dataset.splits.values()),
        vocabulary=len(encoding.tokenizer.vocabulary) if encoding.tokenizer else 0,
        span_tags=is_span_scheme(encoding.labels),
        vector_width=next(map(len, vectors.values()), None),
        validation_groups=len(set(validation.origins.get("group", ()))) if validation else 0,
        amplifies_inputs=input_gain is not None,
        classes=probe_classes(training, encoding) if classifies_series else ClassStatistics(),
        binary_label_count=len(encoding.labels) if encoding.yes_or_no else 0,
        series=describe_series(training, encoding) if has_horizon else SeriesStatistics(),
    )


def _require_batch_memory(config: ModelConfig, batch_size: int, dataset: Dataset) -> None:
    """Raise RnnbuildError unless the activations of the largest batch fit in memory."""
    training = dataset.splits["train"]
    batch_size = min(batch_size, len(training))
    max_length = int(training.inputs.lengths.max())
    length_key = "data.max_length" if training.texts else "data.window"
    require_memory(
        FLOAT_BYTES * batch_size * max_length * config.training_floats,
        f"A batch of {batch_size:,} sequences of {max_length:,} steps",
        f"Lower `train.batch_size` or `model.units`, or shorten the sequences with `{length_key}`.",
    )


def _require_forecast_memory(config: ModelConfig, dataset: Dataset) -> None:
    """Raise RnnbuildError unless the forecasts of the held-out splits, or else the training split, fit in memory."""
    scored_splits = [split for split in dataset.splits if split != "train"] or ["train"]
    example_count = sum(len(dataset.splits[split]) for split in scored_splits)
    require_memory(
        FORECAST_COPIES * FLOAT_BYTES * example_count * config.horizon * len(dataset.encoding.targets),
        f"Scoring {example_count:,} forecasts with a horizon of {config.horizon:,}",
        "Lower `model.head.horizon`, or raise `data.stride`.",
    )
