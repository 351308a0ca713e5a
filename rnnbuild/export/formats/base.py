"""The interface of an export format, and the context that every format is written from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnnbuild.compiler.ir import Program
from rnnbuild.compiler.lowering import lower_model
from rnnbuild.compiler.passes.fuse_gates import fuse_gates
from rnnbuild.compiler.passes.quantize import quantize_program
from rnnbuild.data.examples import Examples
from rnnbuild.data.sample import TRAINING_SPLIT, Sample
from rnnbuild.errors import RnnbuildError
from rnnbuild.model.heads import Head
from rnnbuild.spec import Spec
from rnnbuild.spec.task import Task
from rnnbuild.utils.arrays import Array

if TYPE_CHECKING:
    from rnnbuild.compiler.backends.c.footprint import Footprint
    from rnnbuild.layers import Network

Outputs = dict[str, Array]  # The named outputs of one example, with no batch axis.


class RuntimeMissingError(RnnbuildError):
    """The runtime that would verify an export is not installed. The message says how to install it."""


@dataclass
class ExportContext:
    """A trained network with its export options, and the programs that are compiled from it on demand."""

    network: Network
    spec: Spec
    sample: Examples  # A run's `Sample`. Any other examples count as training examples.
    name: str  # The prefix of file names and identifiers in C.

    @cached_property
    def head(self) -> Head:
        return self.network.head

    @property
    def task(self) -> Task:
        return self.head.task

    @cached_property
    def verification_sample(self) -> Sample:
        """The sample, without the additional training examples that are longer than `edge.max_steps`."""
        sample = self.sample if isinstance(self.sample, Sample) else Sample.from_examples(self.sample, TRAINING_SPLIT)
        max_steps = self.spec.edge.max_steps
        return sample.limit_length(max_steps) if max_steps else sample

    @property
    def max_steps(self) -> int:
        """The sequence length for which firmware allocates memory."""
        limit = self.spec.edge.max_steps
        max_length = int(self.verification_sample.inputs.lengths.max())
        if limit and limit < max_length and not self.program.is_streaming:
            split = "held-out" if self.verification_sample.held_out_count else "training"
            raise RnnbuildError(
                f"`edge.max_steps` is {limit}, but a {split} example has {max_length} steps. Raise --max-steps."
            )
        return limit or max_length

    @cached_property
    def weights_sha256(self) -> str:
        return self.network.compute_digest()

    @cached_property
    def program(self) -> Program:
        """The float program."""
        return self.lower_network()

    @cached_property
    def c_program(self) -> Program:
        """`program`, quantised if `edge.quantize` is set."""
        return self.quantize_if_requested(self.program)

    @cached_property
    def tflite_program(self) -> Program:
        """A program with fused gates, quantised if `edge.quantize` is set."""
        return self.quantize_if_requested(fuse_gates(self.lower_network()))

    def lower_network(self) -> Program:
        """Return a new float program, which the caller may modify."""
        return lower_model(self.network.config, self.network.get_named_weights(), self.spec.edge)

    def quantize_if_requested(self, program: Program) -> Program:
        """Return `program`, calibrated on the sample and quantised if `edge.quantize` is set."""
        return quantize_program(program, self.sample) if self.spec.edge.quantize else program


class Stepper(NamedTuple):
    """The `step` interface of a loaded export."""

    create_state: Callable[[], Any]  # Returns an initial state.
    step: Callable[[Any, Any], tuple[Outputs, Any]]  # Maps one input and a state to outputs and the next state.
    get_inputs: Callable[[Examples], Any] = lambda example: example.inputs.flatten()  # One input for each step.


@dataclass
class LoadedExport:
    """The entry points of an export that is loaded in its runtime."""

    interface: dict[str, Any]  # Entries for `export.json`, such as the name, type and shape of each tensor.
    run_one: Callable[[Examples], Outputs]
    run_batch: Callable[[Examples], list[Outputs]] | None = None
    stepper: Stepper | None = None
    run_counts: Callable[[Examples], Outputs] | None = None  # Runs one example as integer sensor counts.
    run_self_test: Callable[[], Any] = field(default=lambda: None)


class ExportFormat(ABC):
    """Writes and loads the files of one format. See `rnnbuild.export.registry`."""

    def __init__(self, context: ExportContext) -> None:
        self.context = context
        self.head = context.head
        self.network = context.network

    @property
    @abstractmethod
    def paths(self) -> list[str]:
        """The paths that `write` creates, relative to its directory. The first is the model."""

    @abstractmethod
    def write(self, directory: Path, /) -> None:
        """Write `paths` under `directory`. Their parent directories exist."""

    @abstractmethod
    def load(self, directory: Path, /) -> LoadedExport:
        """Return the export under `directory`, loaded in its runtime, or raise `RuntimeMissingError`."""

    def measure_footprint(self, directory: Path, /) -> Footprint | None:
        """Return the flash and RAM that the export under `directory` needs, or None if it is not firmware."""
        return None


def describe_tensor(dtype: Any, shape: Any) -> dict[str, Any]:
    """Return a tensor's entry in `export.json`. A dynamic dimension is None."""
    dimensions = [None if size is None or size < 0 else int(size) for size in shape]
    return {"type": np.dtype(dtype).name, "shape": dimensions}


def run_steps(stepper: Stepper, example: Examples) -> list[Outputs]:
    """Return the outputs after each step of `example`."""
    state = stepper.create_state()
    step_outputs = []
    for step_input in stepper.get_inputs(example):
        outputs, state = stepper.step(step_input, state)
        step_outputs.append(outputs)
    return step_outputs


def merge_step_outputs(step_outputs: list[Outputs], task: Task) -> Outputs:
    """Return the outputs of a full run: the label decoded at every step, or else the outputs of the last step."""
    if task.decoder is None:
        return step_outputs[-1]
    return {task.output_name: np.array([outputs[task.output_name] for outputs in step_outputs])}


def extract_outputs(example_outputs: list[Outputs], head: Head) -> list[Array]:
    """Return the main output of each example. String labels are converted to indices, and their padding is removed."""
    label_indices = {label.encode(): index for index, label in enumerate(head.encoding.labels)}
    arrays = []
    for outputs in example_outputs:
        values = outputs[head.task.output_name]
        if values.dtype.kind in "OS":
            values = np.array([label_indices[label] for label in values.tolist() if label])
        arrays.append(values)
    return arrays
