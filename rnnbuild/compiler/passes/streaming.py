"""Converts a unidirectional program to a function of one input row and one state vector."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate, batched
from typing import NamedTuple

import numpy as np

from rnnbuild.compiler.frames import build_suffix_frame
from rnnbuild.compiler.graphs import concatenate_nodes, make_placeholder, slice_node, substitute_nodes, take_minimum
from rnnbuild.compiler.interpreter import compute_initial_states
from rnnbuild.compiler.ir import EdgePolicy, Frame, Map, Program, Stage, TokenLookup, make_map
from rnnbuild.graph.nodes import Node, Op, relu
from rnnbuild.utils.arrays import Array

MAX_JOIN_INPUTS = 10  # The limit of TFLite Micro's CONCATENATION.
# With this as the last element of the state, no state restarts. Adding 1 to it has no effect in float32.
STOPPED_CLOCK = -(2.0**30)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(Program):
    """A program with no scan or frame, for one row. Its maps share nodes, so they should share one cache of values."""

    state: Node  # An input besides `input.node`. It starts as zeros.
    next_state: Node  # The result of one of the stages.


class WindowStep(NamedTuple):
    """Updates a stored window. The state has the last rows, oldest first, and then how many of them are valid."""

    state: Node  # A placeholder. The other three nodes are graphs of it and of the program's `input.node`.
    next_state: Node
    rows: Node  # The updated window, flattened.
    length: Node  # The number of valid rows, which are the last ones.
    frame: Frame  # Moves those rows to the start.


def build_step_program(program: Program) -> StepProgram:
    """Return the step of `program`, whose `is_streaming` must be true. It follows the program's `stream_plan`."""
    return _StepBuilder(program).build_program()


def build_window_step(program: Program) -> WindowStep:
    """Return the update of the window that `step` stores where the plan has `stores_window`."""
    window, row = program.stream_plan.window, program.input.node
    assert window
    state = make_placeholder("state", window * row.width + 1)
    earlier_rows = [slice_node(state, row.width, (window - 1) * row.width)] if window > 1 else []
    rows = concatenate_nodes([*earlier_rows, row])
    length = take_minimum(slice_node(state, state.width - 1, 1) + 1, window)
    return WindowStep(state, concatenate_nodes([rows, length]), rows, length, build_suffix_frame(row, window))


class _StepBuilder:
    """The state vector has the staggered states of each phase, the current phase first, and then any counters."""

    def __init__(self, program: Program) -> None:
        (self._scan,) = program.scans
        self._program, self._plan = program, program.stream_plan
        row_stage = program.preprocessing[0]
        if isinstance(row_stage, TokenLookup):  # The initial state has already read the start token.
            row_stage = replace(row_stage, start_id=None)
        self._stages: list[Stage] = [row_stage]
        self._row = row_stage.result
        self._constants = dict(program.constants)
        self._frac_bits = dict(program.frac_bits)
        self._floating_nodes = set(program.floating_nodes)
        self._updates = self._scan.all_states
        if program.input.tokenizer:  # A token whose id is 0 is padding, which changes no state.
            is_padding = relu(1 - slice_node(self._row, 0, 1))
            self._updates = {old: _select_node(is_padding, old, new) for old, new in self._updates.items()}
        self._scan_width = sum(old.width for old in self._updates)
        self._fields: dict[str, Node] = {}
        self._next_fields: dict[str, Node] = {}

    def build_program(self) -> StepProgram:
        program, scan, widths = self._program, self._scan, self._get_field_widths()
        state = make_placeholder("state", sum(widths.values()))
        # The state is stored relative to its initial value, so that a caller can start with zeros.
        start = None
        if initial_states := compute_initial_states(program, scan):
            start = self._add_vector("start", np.concatenate([initial_states[old] for old in self._updates]))
        self._fields = dict(
            zip(widths, _split_node(state if start is None else state + start, widths.values()), strict=True)
        )

        is_complete = self._assemble_patch()
        vectors = self._restart_states(is_complete)
        outputs, next_vectors = zip(
            *(self._advance_state(vector, index) for index, vector in enumerate(vectors)), strict=True
        )
        self._next_fields["states"] = self._commit_states(_concatenate_in_groups(list(next_vectors)), is_complete)
        next_vector = _concatenate_in_groups([self._next_fields[name] for name in widths])
        next_state = make_map("next_state", next_vector if start is None else next_vector - start)

        later_stages = program.stages[program.stages.index(scan) + 1 :]
        output = Map(scan.name, scan.result, self._select_oldest(outputs))
        return StepProgram(
            input=program.input,
            output=program.output,
            stages=[*self._stages, next_state, output, *later_stages],
            network_input=program.network_input,
            logits=program.logits,
            weights=program.weights,
            constants=self._constants,
            stream_plan=self._plan,
            matrices=program.matrices,
            frac_bits=self._frac_bits,
            floating_nodes=frozenset(self._floating_nodes),
            state=state,
            next_state=next_state.result,
        )

    def _get_field_widths(self) -> dict[str, int]:
        plan, frame = self._plan, self._program.patch_frame
        widths = {"states": plan.phase_count * plan.state_count * self._scan_width}
        if frame and frame.edge is EdgePolicy.ZEROS:
            widths |= {"pending": frame.result.width, "position": 1}
        elif frame:  # `row_count` saturates at one patch.
            widths |= {"history": frame.result.width - self._row.width, "position": 1, "row_count": 1}
        if plan.state_count > 1:
            widths["clock"] = 1  # The index of the current patch within the period.
        return widths

    def _assemble_patch(self) -> Node | None:
        """Append the map for the patch that ends at this row. Return whether the row completes a patch."""
        if (frame := self._program.patch_frame) is None:
            return None
        size, row, position = frame.size, self._row, self._fields["position"]
        is_complete = relu(position - (size - 2))
        self._next_fields["position"] = (1 - is_complete) * (position + 1)
        if frame.edge is EdgePolicy.ZEROS:
            positions = self._add_vector("positions", np.arange(size).repeat(row.width))
            patch = self._fields["pending"] + _concatenate_in_groups([row] * size) * _is_equal(position, positions)
            self._next_fields["pending"] = (1 - is_complete) * patch
        else:
            row_count = self._fields["row_count"]
            history = self._fields["history"] + _concatenate_in_groups([row] * (size - 1)) * relu(1 - row_count)
            patch = concatenate_nodes([history, row])
            self._next_fields["history"] = slice_node(patch, row.width, history.width)
            self._next_fields["row_count"] = size - relu(size - 1 - row_count)
        self._stages.append(Map(frame.name, frame.result, patch))
        return is_complete

    def _restart_states(self, is_complete: Node | None) -> list[Node]:
        """Advance the clock. Return the staggered states of the current phase, with zeros for any that restarts."""
        plan = self._plan
        vectors = _split_node(self._fields["states"], [self._scan_width] * plan.state_count)
        if plan.state_count == 1:
            return vectors
        clock = self._fields["clock"]
        advanced = clock + (1 if is_complete is None else is_complete)
        self._next_fields["clock"] = advanced * (1 - relu(advanced - (plan.period - 1)))
        factors = _split_node(1 - _is_equal(clock, self._add_restart_indices()), [1] * plan.state_count)
        return [vector * factor for vector, factor in zip(vectors, factors, strict=True)]

    def _advance_state(self, vector: Node, index: int) -> tuple[Node, Node]:
        """Copy the scan's step for the staggered state `vector`. Return its output, and the next value of `vector`."""
        copies: dict[Node, Node] = {}
        for old, part in zip(self._updates, _split_node(vector, [old.width for old in self._updates]), strict=True):
            self._stages.append(make_map(f"{old.name}_{index}", part))
            copies[old] = self._stages[-1].result
        next_states = {old: substitute_nodes(new, copies) for old, new in self._updates.items()}
        if pooling := self._scan.pooling:
            output = substitute_nodes(pooling.output, dict(next_states))
        else:
            output = substitute_nodes(self._scan.output, copies)
        for node, copy in copies.items():
            if node in self._frac_bits:
                self._frac_bits[copy] = self._frac_bits[node]
            if node in self._floating_nodes:
                self._floating_nodes.add(copy)
        return output, _concatenate_in_groups(list(next_states.values()))

    def _select_oldest(self, outputs: tuple[Node, ...]) -> Node:
        """Return the output of the next state to restart: state i until the clock reaches its index, then state 0."""
        output = outputs[0]
        if len(outputs) > 1:
            is_pending = 1 - relu(1 - relu(self._add_restart_indices() - self._fields["clock"]))
            for index in range(len(outputs) - 1, 0, -1):
                output = _select_node(slice_node(is_pending, index, 1), outputs[index], output)
        return output

    def _commit_states(self, new: Node, is_complete: Node | None) -> Node:
        """Return the next value of the field `states`, where `new` has the advanced states of the current phase."""
        old, phase_count = self._fields["states"], self._plan.phase_count
        if is_complete is None:
            return new
        if phase_count == 1:  # A partial patch produces an output, and leaves the states unchanged.
            return _select_node(is_complete, new, old)
        # All phases share the first patch. After it, each row completes a patch of one phase.
        is_past_first_patch = relu(self._fields["row_count"] - (self._plan.patch - 1))
        rotated = concatenate_nodes([slice_node(old, new.width, old.width - new.width), new])
        return _select_node(is_past_first_patch, rotated, _concatenate_in_groups([new * is_complete] * phase_count))

    def _add_restart_indices(self) -> Node:
        return self._add_vector("restarts", np.array(self._plan.restart_indices))

    def _add_vector(self, name: str, values: Array) -> Node:
        self._constants[name] = values.astype(np.float32)
        return Node(Op.VECTOR, len(values), name=name)


def _split_node(node: Node, widths: Collection[int]) -> list[Node]:
    offsets = accumulate(widths, initial=0)
    return [slice_node(node, offset, width) for offset, width in zip(offsets, widths, strict=False)]


def _concatenate_in_groups(nodes: list[Node]) -> Node:
    while len(nodes) > 1:
        nodes = [concatenate_nodes(list(group)) for group in batched(nodes, MAX_JOIN_INPUTS, strict=False)]
    return nodes[0]


def _select_node(condition: Node, if_one: Node, if_zero: Node) -> Node:
    return condition * if_one + (1 - condition) * if_zero


def _is_equal(left: Node, right: Node) -> Node:
    """Return 1 where two integers are equal, and otherwise 0, by ops that every Micro runtime has in float."""
    difference = left - right
    return relu(1 - difference * difference)
