"""The firmware interface of a program, which the C export and the TFLite Micro wrapper share."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from rnnbuild.compiler.backends.c.literals import format_float, format_initializer, format_string
from rnnbuild.compiler.ir import Axis, ColumnInfo, Program, TokenLookup, Unit

if TYPE_CHECKING:
    import jinja2

SELF_TEST_STEPS = 8
SELF_TEST_VALUES = 8  # The number of logits or outputs that a self-test compares.
OUTPUT_DESCRIPTIONS = {
    Unit.CLASS_PROBABILITY: "the probability of each of {name}_labels",
    Unit.LABEL_PROBABILITY: "the independent probability of each of {name}_labels",
    Unit.TOKEN_PROBABILITY: "the probability that each token comes next",
    Unit.LABEL_INDEX: "one number for each step: the index of its label in {name}_labels",
    Unit.TARGET_VALUE: "the value of each of {name}_targets, {units}",
}


class Variant(NamedTuple):
    """A family of entry points, which differ in the type of their inputs and outputs."""

    suffix: str
    type: str


FLOAT_VARIANT = Variant("", "float")
COUNT_VARIANT = Variant("_counts", "int16_t")


class Count(NamedTuple):
    """The meaning of a feature's 16-bit sensor counts: its value is `zero + count * size`, in the units of the data."""

    zero: float
    size: float


class NameList(NamedTuple):
    """An array of strings that the header declares."""

    key: str
    names: list[str]
    comment: str

    @property
    def item_size(self) -> int:
        return max(len(name.encode()) for name in self.names) + 1


@dataclass(frozen=True)
class Interface:
    program: Program
    name: str  # The prefix of every public identifier.
    max_steps: int

    def render_template(self, template_name: str, variant: Variant = FLOAT_VARIANT, **values: Any) -> str:
        """Return the text of a template, with `values` and those that every template may use."""
        shared_values = {
            "api": self,
            "name": self.name,
            "NAME": self.macro_prefix,
            "program": self.program,
            "plan": self.program.stream_plan,
            "tokenizer": self.program.input.tokenizer,
            "suffix": variant.suffix,
            "type": variant.type,
        }
        return _load_environment().get_template(f"{template_name}.jinja").render(shared_values | values)

    @property
    def macro_prefix(self) -> str:
        return self.name.upper()

    @property
    def reads_utf8(self) -> bool:
        """Whether the export contains the tokenizer."""
        tokenizer = self.program.input.tokenizer
        return bool(tokenizer and tokenizer.uses_pattern)

    @property
    def has_step_outputs(self) -> bool:
        return self.program.output.axis is Axis.STEP

    @property
    def stores_token_count(self) -> bool:
        """Whether the workspace has `steps`, which tells the caller of `run_text` the number of outputs."""
        return self.has_step_outputs and self.program.input.tokenizer is not None

    @property
    def min_steps(self) -> int:
        """0 where an empty input has an output: an empty one, or that for the start token."""
        lookup = self.program.find_stage(TokenLookup)
        return 0 if lookup and (self.has_step_outputs or lookup.start_id is not None) else 1

    @property
    def run_function(self) -> str:
        """The name of the entry point for a sequence."""
        return f"{self.name}_run_ids" if self.program.input.tokenizer else f"{self.name}_run"

    @property
    def output_size(self) -> int:
        return self.program.output.node.width * self.program.output.horizon

    @property
    def output_description(self) -> str:
        description = OUTPUT_DESCRIPTIONS[self.program.output.unit].format(name=self.name, units=self._units)
        if self.program.output.axis is Axis.HORIZON:
            return f"{self.macro_prefix}_HORIZON rows, each with {description}"
        return description

    @property
    def constants(self) -> dict[str, int]:
        """The sizes that the header defines, by macro name without the prefix."""
        model_input, output = self.program.input, self.program.output
        constants = {"OUTPUTS": self.output_size}
        if output.axis is Axis.HORIZON:
            constants["HORIZON"] = output.horizon
        if model_input.tokenizer:
            constants["TOKENS"] = len(model_input.tokenizer.vocabulary)
        if model_input.window and model_input.stride:
            constants |= {"WINDOW": model_input.window, "STRIDE": model_input.stride}
        return constants

    @property
    def name_lists(self) -> list[NameList]:
        features, output = self.program.input.features, self.program.output
        name_lists = [
            NameList("labels", output.labels, "The labels, by index."),
            NameList("features", _get_names(features), f"An input row has a value for each of these, {self._units}."),
            NameList("targets", _get_names(output.targets), "The targets, in output order."),
        ]
        for index, feature in enumerate(features):
            comment = f"Feature {index} is passed as its index in this list, or as -1 if it is not listed."
            name_lists.append(NameList(f"categories_{index}", feature.categories or [], comment))
        return [name_list for name_list in name_lists if name_list.names]

    @property
    def offset_column(self) -> ColumnInfo | None:
        """The first column whose offset the caller must apply."""
        columns = [*self.program.input.features, *self.program.output.targets]
        return next((column for column in columns if column.offset), None)

    @property
    def no_step_reason(self) -> str:
        """Why the header declares no `step`, where it does not."""
        if self.program.no_step_reason:
            return self.program.no_step_reason
        return (
            "a forecast reads only its last window" if self.program.window_frame else "edge.stream_functions omits it"
        )

    @property
    def _units(self) -> str:
        return "in the units of the training data" + (", minus the offsets below" if self.offset_column else "")


def _get_names(columns: list[ColumnInfo]) -> list[str]:
    return [column.name for column in columns]


@cache
def _load_environment() -> jinja2.Environment:
    import jinja2  # An estimate of sizes renders no template, and `check` must start quickly.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "c_float": format_float,
        "c_string": format_string,
        "initializer": format_initializer,
        "lines": "\n".join,
    }
    return environment
