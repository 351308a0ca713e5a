"""The `model` section."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SerializeAsAny, ValidationInfo, field_validator

from rnnbuild.graph.cells import get_gates_type
from rnnbuild.graph.cells.custom import CELL_REFERENCE_PATTERN
from rnnbuild.graph.cells.fastgrnn import FastGrnn
from rnnbuild.graph.cells.gates import Gates
from rnnbuild.graph.cells.gru import Gru
from rnnbuild.graph.cells.lstm import Lstm
from rnnbuild.graph.cells.rnn import Rnn
from rnnbuild.spec.data import FilePath
from rnnbuild.spec.heads import MAX_DEPTH, HeadField
from rnnbuild.spec.task import OutputAxis, TargetType
from rnnbuild.utils.options import Options, Rate, ValidationIssue, Width

Widths = Annotated[list[Width], Field(min_length=1, max_length=MAX_DEPTH)]


def _check_cell_reference(text: str) -> str:
    """Pydantic's own `pattern` rejects the surrogates of a path that is not UTF-8."""
    if not re.match(CELL_REFERENCE_PATTERN, text):
        raise ValueError("must be a built-in cell or `file.py:function`")
    return text


CellReference = Annotated[
    str,
    Field(title="`file.py:function`", json_schema_extra={"pattern": CELL_REFERENCE_PATTERN}),
    AfterValidator(_check_cell_reference),
]


class Vectors(Options):
    """An embedding that starts from pretrained vectors."""

    size: Width | None = None
    """The width. By default that of the vectors."""
    vectors: FilePath | None = None
    """A GloVe or word2vec text file. Its first words that training lacks join the vocabulary, up to `data.vocabulary`,
    except in a language model and with word pieces."""
    trainable: bool = True
    """Whether training changes the embedding."""

    def find_issues(self) -> Iterator[ValidationIssue]:
        if self.vectors is None:
            yield from self.reject_ignored_options("without `vectors`", "trainable")


class ModelOptions(Options):
    """The network. Sizes and rates that are omitted are derived from the head and the amount of data."""

    cell: Literal["rnn", "gru", "lstm", "fastgrnn"] | CellReference = "gru"
    """A built-in or custom cell."""
    gates: SerializeAsAny[Gates] = Field(default={}, validate_default=True)
    """The cell's options."""
    units: Width | Widths | None = None
    """The width of every layer, or of each."""
    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | None = None
    """The number of layers. By default 1, or as many as `units` lists."""
    bidirectional: bool = False
    """Read the sequence from both ends."""
    residual: bool = False
    """From the second layer on, add each layer's input to its output."""
    embedding: Width | Vectors | None = None
    """The width of each token's vector."""
    patch: Width | None = None
    """The number of rows concatenated into one recurrent step, which makes long windows faster and easier to learn."""
    dropout: Rate | None = None
    """Dropout of the embedding, between layers and before the head."""
    token_dropout: Rate | None = None
    """The fraction of tokens that training replaces with the unknown token."""
    jitter: Rate | None = None
    """In training, each series' scaled numbers are mixed and shifted at random by about this much,
    as if its sensor had been mounted and calibrated a little differently. By default 0.25 to classify, if a linear
    probe on the training data finds that every pair of classes stays separable; otherwise, or above 64 columns, 0."""
    recurrent_dropout: Rate | None = None
    """Dropout of the state where the gates read it, with one mask for a whole sequence."""
    zoneout: Rate = 0.0
    """The probability that a unit keeps its previous state at a step."""
    head: HeadField = Field(default="classify", validate_default=True)
    """The prediction task: a name, or a mapping with `type` and the head's options."""

    @field_validator("gates", mode="before", json_schema_input_type=Rnn | Gru | Lstm | FastGrnn | Gates)
    @classmethod
    def _validate_gates(cls, value: Any, info: ValidationInfo) -> Gates:
        if "cell" not in info.data:
            return Gates()  # The cell is invalid, so its options cannot be validated.
        return get_gates_type(info.data["cell"]).model_validate({} if value is None else value)

    def find_issues(self) -> Iterator[ValidationIssue]:
        if isinstance(self.units, list) and self.depth not in (None, len(self.units)):
            yield ValidationIssue(("depth",), f"is {self.depth}, but `units` lists {len(self.units)} widths")
        if self.residual and self.layer_count == 1:
            yield ValidationIssue(("residual",), "has no effect with one layer: set `depth`")
        if self.units and self.gates.rank and self.gates.rank >= max(self.widths):
            reason = f"must be below the number of units ({max(self.widths)}), but got {self.gates.rank}"
            yield ValidationIssue(("gates", "rank"), reason)
        if self.units and self.gates.layer_norm and min(self.widths) == 1:
            yield ValidationIssue(("gates", "layer_norm"), "requires at least 2 units")
        task = self.head.get_task(multi_label=False)
        if self.bidirectional and task.target_type is TargetType.TOKEN:
            yield ValidationIssue(("bidirectional",), "cannot be used for a language model, which would see its target")
        if task.output_axis is OutputAxis.HORIZON:
            yield from self.reject_ignored_options("in a forecast", "jitter")
        if task.predicts_each_step:
            yield from self.reject_ignored_options(
                f"with the {self.head.type} head, which predicts at every step", "patch"
            )

    @property
    def layer_count(self) -> int:
        return len(self.units) if isinstance(self.units, list) else self.depth or 1

    @property
    def widths(self) -> list[int]:
        assert self.units is not None
        return self.units if isinstance(self.units, list) else [self.units] * self.layer_count

    @property
    def vectors(self) -> Vectors:
        """The embedding's options, also where the spec gives only a width."""
        return self.embedding if isinstance(self.embedding, Vectors) else Vectors(size=self.embedding)
