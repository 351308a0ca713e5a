"""The preprocessing state that is learnt from the training split. Runs and exports store it under these field names."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnnbuild.data.conventions import REJECT_UNKNOWN_KEYS, Conventions
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.utils.arrays import Array

MAX_CATEGORIES = 1000
MAX_LABELS = 10_000
UNKNOWN_CATEGORY = -1


@dataclass
class Column:
    __pydantic_config__ = REJECT_UNKNOWN_KEYS

    name: str
    mean: float = 0.0
    scale: float = 1.0
    constant: bool = False
    categories: list[str] | None = None  # The model's input for a category is its index in this list.
    non_negative: bool = False  # For a target: predictions are clamped at zero.
    offset: float = 0.0  # Subtracted in float64, before the model receives a value. `mean` is of the differences.

    @property
    def width(self) -> int:
        """The number of inputs after one-hot encoding."""
        return 1 if self.categories is None else len(self.categories)


@dataclass
class Encoding:
    __pydantic_config__ = REJECT_UNKNOWN_KEYS

    tokenizer: Tokenizer | None = None
    features: list[Column] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # In output order: classes, tags or binary label columns.
    yes_or_no: bool = False  # Whether the task is multi-label.
    targets: list[Column] = field(default_factory=list)  # The numeric targets.
    conventions: Conventions = field(default_factory=Conventions)

    @property
    def target_scales(self) -> Array:
        """The training standard deviation of each numeric target."""
        return np.array([target.scale for target in self.targets], np.float32)

    @property
    def has_numbers(self) -> bool:
        return any(feature.categories is None for feature in self.features)

    def add_target_offsets(self, values: Any) -> Any:
        """Return the model's outputs in the user's units, in float64 if a target has an offset."""
        offsets = np.array([target.offset for target in self.targets])
        return values + offsets if offsets.any() else values
