"""The intermediate representation: a whole model, from raw input to prediction, as an ordered list of stages.

Each stage defines one or more placeholder nodes, such as `result`, which later stages read. A value has either one
row for each step of a sequence, or one row for the sequence. Where a stage reads both, the latter is broadcast.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from rnnbuild.compiler.fixed_point import QuantizedMatrix
from rnnbuild.compiler.graphs import make_placeholder
from rnnbuild.compiler.stream_plan import StreamPlan
from rnnbuild.data.text.tokenizer import Tokenizer
from rnnbuild.graph.equations import Equations
from rnnbuild.graph.nodes import Node, sort_topologically
from rnnbuild.utils.arrays import Array

# The weights that LOOKUP nodes name, by index. A tokenizer without affixes has only the first.
EMBEDDING_TABLES = ("embedding", "shapes", "suffixes", "prefixes")


@dataclass(frozen=True)
class ColumnInfo:
    """A feature or a numeric target, as the training data had it."""

    name: str
    mean: float
    scale: float
    offset: float  # The caller subtracts it from an input and adds it to an output, in float64.
    constant: bool
    non_negative: bool
    categories: list[str] | None  # A category is passed as its index in this list.


@dataclass(frozen=True)
class Input:
    name: str
    node: Node  # One step: a token id, or a raw value for each of `features`.
    features: list[ColumnInfo]
    tokenizer: Tokenizer | None
    window: int | None  # The length of the training examples, if they were windows of a series.
    stride: int | None


class Axis(StrEnum):
    """What an output has one row for."""

    SEQUENCE = auto()
    STEP = auto()
    HORIZON = auto()


class Unit(StrEnum):
    """What the elements of an output are."""

    CLASS_PROBABILITY = auto()  # One for each label. They sum to 1.
    LABEL_PROBABILITY = auto()  # One for each label. They are independent.
    TOKEN_PROBABILITY = auto()  # One for each token of the vocabulary. They sum to 1.
    LABEL_INDEX = auto()  # One integer.
    TARGET_VALUE = auto()  # One for each target, in the units of the data.


@dataclass(frozen=True)
class Output:
    name: str
    node: Node  # One row.
    axis: Axis
    unit: Unit
    labels: list[str]
    targets: list[ColumnInfo]
    horizon: int  # The number of rows along `Axis.HORIZON`, and otherwise 1.


@dataclass(eq=False)
class Stage:
    name: str  # A C identifier.
    result: Node


@dataclass(eq=False)
class Map(Stage):
    """Evaluates the graph `output` on each row."""

    output: Node


class ScalingTable(NamedTuple):
    """Unit i is `(row[columns[i]] - means[i]) * factors[i] + (row[columns[i]] == categories[i])`."""

    columns: Array
    means: Array
    factors: Array
    categories: Array  # NaN for a numeric feature.


@dataclass(eq=False)
class Scale(Map):
    """Standardises and one-hot encodes raw features. `table` has the graph's coefficients, for integer kernels."""

    table: ScalingTable


class UnscalingTable(NamedTuple):
    """Target i is `logit * factors[i] + means[i]`, with any `Normalize` inverted, and at least `lower_bounds[i]`."""

    columns: Array  # The feature of each target, in a forecast.
    means: Array
    factors: Array
    lower_bounds: Array | None


@dataclass(eq=False)
class Unscale(Map):
    """Converts logits to the targets' units. `table` has the graph's coefficients, for integer kernels."""

    table: UnscalingTable


class EdgePolicy(StrEnum):
    """Which rows a `Frame` reads where the sequence does not fit its frames exactly."""

    OVERLAP_FIRST = auto()  # Frames are aligned with the end, and the first two overlap.
    OVERLAP_LAST = auto()  # Frames are aligned with the start, and the last two overlap.
    ZEROS = auto()  # The last frame is filled with zeros.
    LAST_WINDOW = auto()  # Only the last `window` rows are read. The first of them is repeated to fill `row_count`.
    VALID_SUFFIX = auto()  # `length` counts the valid rows at the end of a buffer. The last of them is repeated.


@dataclass(eq=False)
class Frame(Stage):
    """Selects rows of `source`, and concatenates each `size` of them into one step.

    `row_index` and `step_count` are graphs of int32 scalars, with the ops CONSTANT, ADD, SUBTRACT, MULTIPLY, MAXIMUM,
    MINIMUM and DIVIDE, whose arguments are never negative. Row k of step t is at `position` t * size + k. Under
    `EdgePolicy.ZEROS`, a row whose `position` is at least `length` is zeros instead.
    """

    source: Node
    size: int
    edge: EdgePolicy
    length: Node  # The placeholder for the number of rows of `source`, which is at least 1.
    position: Node
    row_index: Node  # Of `length` and `position`. Unless `step_count` is constant, it is valid past the last step.
    step_count: Node  # Of `length`.
    window: int | None = None  # Only under `EdgePolicy.LAST_WINDOW`.
    row_count: int | None = None  # The constant `step_count` of a frame that selects a window or a suffix.


@dataclass(frozen=True, eq=False)
class Cell:
    """The equations that a scan was lowered from, for an executor that compiles cells."""

    equations: Equations
    source: Node  # The input of the equations.
    weight_names: list[str]  # For each of `equations.weights`, its key in `Program.weights`.


@dataclass(frozen=True, eq=False)
class Pooling:
    """Reduces a scan's outputs to one row, by more states. A back end may use a kernel for `kind` instead."""

    kind: str  # last, mean, max or attention.
    attention: Node | None  # The attention logit of the step.
    states: dict[Node, Node]  # Empty if the result is a state of the cell.
    output: Node  # The pooled row, as a graph of the final states.


@dataclass(eq=False)
class Scan(Stage):
    """One loop over the steps. States start as zeros. `result` is `output` at each step, or else pooled."""

    reverse: bool
    states: dict[Node, Node]  # The placeholder of each state of the cells, and its next value.
    output: Node
    pooling: Pooling | None = None
    cell: Cell | None = None  # Set if the scan is exactly one cell, whose states are `states` in order.

    @property
    def all_states(self) -> dict[Node, Node]:
        """The states of the cells and of the pooling."""
        return self.states | (self.pooling.states if self.pooling else {})

    @property
    def outputs(self) -> list[Node]:
        """`output`, and any attention logit."""
        attention = self.pooling.attention if self.pooling else None
        return [self.output] if attention is None else [self.output, attention]

    @property
    def nodes(self) -> list[Node]:
        """The nodes of one step in topological order, without the pooling's states."""
        return sort_topologically([*self.states.values(), *self.outputs])


@dataclass(eq=False)
class TokenLookup(Stage):
    """Converts a token id to its index in each embedding table. The id 0 is padding.

    Without `affix_ids`, the index is the id. With them, an id is `word * SHAPES + shape`, and the indices are of the
    word, shape, suffix and prefix. A word of at least `len(affix_ids)` is unknown, and the excess is its affix id.
    """

    source: Node
    affix_ids: Array | None  # `suffix * prefix_count + prefix` for each word of the vocabulary.
    prefix_count: int
    start_id: int | None  # A token that precedes every sequence.


@dataclass(eq=False)
class Normalize(Stage):
    """Computes `(row - origin) / scale` over a whole window, in each masked column.

    The last row is subtracted before any other arithmetic, so that a constant window gives exact zeros and a large
    offset costs no precision. `origin` and `scale` have one row for the sequence, and are 0 and 1 outside the mask.
    """

    source: Node
    mask: Array  # For each column, 1 if it is normalised and otherwise 0.
    centered: bool  # Whether the origin is the window's mean. Otherwise it is the last row.
    min_scales: Array | None  # The scale is the mean absolute deviation from the origin, and at least this.
    origin: Node
    scale: Node | None  # None, like `min_scales`, if only the origin is subtracted.


@dataclass(eq=False)
class Fork(Stage):
    """Runs the stages up to `Merge` once for each row of `columns`, on those columns of `source`."""

    source: Node
    columns: Array  # [runs, result width]


@dataclass(eq=False)
class Merge(Stage):
    """Concatenates the rows of `source` from all runs, as [targets, horizon], and transposes that."""

    source: Node
    horizon: int


@dataclass(eq=False)
class Argmax(Stage):
    """Selects the index of the largest unit of each row."""

    source: Node


@dataclass(eq=False)
class Viterbi(Stage):
    """Selects the sequence of labels with the largest sum of logits and transitions."""

    source: Node
    transitions: Array  # [from, to]. The last index is the start or the end of the sequence.


@dataclass(frozen=True, eq=False)
class Program:
    """`stages` are the preprocessing up to `network_input`, the network up to `logits`, and the postprocessing."""

    input: Input
    output: Output
    stages: list[Stage]
    network_input: Node
    logits: Node
    weights: dict[str, Array]  # Of the network. An embedding has a column for each token, like an output matrix.
    constants: dict[str, Array]  # The other vectors that graphs name. They are never quantised.
    stream_plan: StreamPlan
    # Only the network is quantised.
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    frac_bits: dict[Node, int] = field(default_factory=dict)  # The Q format of each 16-bit value.
    floating_nodes: frozenset[Node] = frozenset()  # These have that format only as arguments of fixed-point ops.

    def get_stages[T: Stage](self, stage_type: type[T]) -> list[T]:
        """Return the stages of `stage_type`, in order."""
        return [stage for stage in self.stages if isinstance(stage, stage_type)]

    def find_stage[T: Stage](self, stage_type: type[T]) -> T | None:
        """Return the first stage of `stage_type`, or None."""
        return next(iter(self.get_stages(stage_type)), None)

    @property
    def preprocessing(self) -> list[Stage]:
        return self.stages[: self._count_stages_through(self.network_input)]

    @property
    def network(self) -> list[Stage]:
        """Only scans and maps."""
        return self.stages[len(self.preprocessing) : self._count_stages_through(self.logits)]

    @property
    def postprocessing(self) -> list[Stage]:
        return self.stages[self._count_stages_through(self.logits) :]

    @property
    def scans(self) -> list[Scan]:
        return self.get_stages(Scan)

    @property
    def network_nodes(self) -> list[Node]:
        """The nodes of each stage of the network, in topological order. Two stages may share a node."""
        return [node for stage in self.network for node in iterate_nodes(stage)]

    @property
    def arrays(self) -> dict[str, Array]:
        """Every array that a node names."""
        return self.weights | self.constants

    @property
    def patch_frame(self) -> Frame | None:
        """The frame that concatenates several rows into one step of the network."""
        return next((frame for frame in self.get_stages(Frame) if frame.size > 1), None)

    @property
    def window_frame(self) -> Frame | None:
        """The frame that selects a forecast's window."""
        return next((frame for frame in self.get_stages(Frame) if frame.edge is EdgePolicy.LAST_WINDOW), None)

    @property
    def patch_size(self) -> int:
        return self.patch_frame.size if self.patch_frame else 1

    @property
    def is_quantized(self) -> bool:
        return bool(self.frac_bits)

    @property
    def no_step_reason(self) -> str | None:
        """Why exports have no `step` function, or None if they can have one."""
        if any(scan.reverse for scan in self.scans):
            return "the backward direction needs the whole sequence"
        if self.find_stage(Viterbi):
            return "a CRF decodes the whole sequence"
        if any(not stage.centered for stage in self.get_stages(Normalize)):
            return "a relative forecast needs the whole sequence, to read it as changes from the last value"
        return None

    @property
    def is_streaming(self) -> bool:
        """Whether `step` updates states in constant time. Otherwise any `step` runs a stored window."""
        return self.no_step_reason is None and not self.stream_plan.stores_window

    @property
    def has_firmware_step(self) -> bool:
        """Whether the C and Micro exports have `step`."""
        return self.no_step_reason is None and self.stream_plan.has_step

    @property
    def has_stored_window_step(self) -> bool:
        """Whether the `step` of the C and Micro exports stores rows and runs them."""
        return self.has_firmware_step and self.stream_plan.stores_window

    def _count_stages_through(self, result: Node) -> int:
        return 1 + next(index for index, stage in enumerate(self.stages) if stage.result is result)


def make_map(name: str, output: Node) -> Map:
    """Return a map with a new placeholder for its result."""
    return Map(name, make_placeholder(name, output.width), output)


def iterate_nodes(stage: Stage) -> Iterator[Node]:
    """Yield the nodes of a scan or a map in topological order, without those of a pooling's states."""
    if isinstance(stage, Scan):
        yield from stage.nodes
    elif isinstance(stage, Map):
        yield from sort_topologically([stage.output])
