"""Runs a program in NumPy, on a padded batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnbuild.compiler import ir
from rnnbuild.data.text.bio_tags import FORBIDDEN
from rnnbuild.data.text.tokenizer import SHAPE_COUNT, UNKNOWN_ID
from rnnbuild.graph.nodes import Node, Op, sort_topologically
from rnnbuild.utils.arrays import Array

# The value of a node is [batch, steps, width], [batch, width], or [width] if it is constant.
type Values = dict[Node, Array]
# Receives the value of each node of a map, or of one step of a scan without its padding.
type Observer = Callable[[Values], None]
# Takes a scan, the results of earlier stages, the program's arrays, each sequence's step count, and any initial states.
# Returns the scan's result, with any value at padded steps, and the final value of each of its `states`.
type ScanExecutor = Callable[[ir.Scan, Values, Mapping[str, Array], Array, Values], tuple[Array, Values]]


def _apply_softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    exponentials /= exponentials.sum(axis=-1, keepdims=True)
    return exponentials


def _apply_sigmoid(logits: Array) -> Array:
    """Return the logistic function. An overflow of the exponential gives the correct limit of 0."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def _concatenate_units(*parts: Array) -> Array:
    leading_shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*leading_shape, part.shape[-1])) for part in parts], axis=-1)


def _multiply_matrix(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix` from one BLAS call, where NumPy would make one for each sequence."""
    if rows.ndim <= 2:
        return rows @ matrix
    return (rows.reshape(-1, rows.shape[-1]) @ matrix).reshape(*rows.shape[:-1], matrix.shape[1])


FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.EQUAL: lambda left, right: (left == right).astype(np.float32),
    Op.TANH: np.tanh,
    Op.SIGMOID: _apply_sigmoid,
    Op.RELU: lambda values: np.maximum(values, 0),
    Op.EXP: np.exp,
    Op.SQRT: np.sqrt,
    Op.SOFTMAX: _apply_softmax,
    Op.REDUCE_SUM: lambda values: values.sum(axis=-1, keepdims=True),
    Op.CONCAT: _concatenate_units,
    Op.IF_POSITIVE: lambda condition, values: np.where(condition > 0, values, 0),
}


class Result(NamedTuple):
    outputs: Array  # [batch, any step or horizon axis, width]. Label indices have no width axis.
    logits: Array  # The runs of a `Fork` are adjacent along the batch axis.
    states: Values  # The final states of all cells.


def evaluate_node(node: Node, values: Values, arrays: Mapping[str, Array]) -> Array:
    """Return the value of `node`. `values` must have the placeholders that it reads, and caches all other nodes."""
    if node in values:
        return values[node]
    args = [evaluate_node(arg, values, arrays) for arg in node.args]
    match node.op:
        case Op.CONSTANT:
            value = np.full(node.width, node.value, np.float32)
        case Op.VECTOR:
            value = arrays[node.name][node.offset : node.offset + node.width]
        case Op.SLICE:
            value = args[0][..., node.offset : node.offset + node.width]
        case Op.GATHER:
            value = args[0].take(arrays[node.name], axis=-1)
        case Op.BROADCAST:
            value = args[0].repeat(node.width, axis=-1)
        case Op.MATMUL:
            value = _multiply_matrix(args[0], arrays[node.name])
        case Op.MATMUL_TRANSPOSED:
            value = _multiply_matrix(args[0], arrays[node.name].T)
        case Op.LOOKUP:
            value = arrays[node.name].T[args[0][..., node.offset].astype(np.intp, copy=False)]
        case _:
            value = FUNCTIONS[node.op](*args)
    values[node] = value
    return value


def execute_scan_in_numpy(
    scan: ir.Scan,
    values: Values,
    arrays: Mapping[str, Array],
    lengths: Array,
    initial_states: Values,
    observe: Observer | None = None,
) -> tuple[Array, Values]:
    """Run `scan` one step at a time. This is the default `ScanExecutor`."""
    batch_size, updates = len(lengths), scan.all_states
    sources = {node: values[node] for node in scan.nodes if node in values}
    step_count = max((source.shape[1] for source in sources.values()), default=lengths.max())
    states = {old: np.zeros((batch_size, old.width), np.float32) for old in updates}
    for old in states.keys() & initial_states.keys():
        states[old][:] = initial_states[old]
    outputs = np.zeros((batch_size, 0 if scan.pooling else step_count, scan.output.width), np.float32)

    steps = range(lengths.max())
    for step in reversed(steps) if scan.reverse else steps:
        active = np.flatnonzero(step < lengths)
        step_values = {node: source[active, step] for node, source in sources.items()}
        step_values |= {old: state[active] for old, state in states.items()}
        for old, new in updates.items():
            states[old][active] = evaluate_node(new, step_values, arrays)
        if not scan.pooling:
            outputs[active, step] = evaluate_node(scan.output, step_values, arrays)
        if observe:
            observe(step_values)
    result = evaluate_node(scan.pooling.output, dict(states), arrays) if scan.pooling else outputs
    return result, {old: states[old] for old in scan.states}


def run_program(
    program: ir.Program,
    inputs: Array,
    lengths: Array,
    states: Values | None = None,
    execute_scan: ScanExecutor = execute_scan_in_numpy,
    observe_map: Observer | None = None,
    logits_only: bool = False,
) -> Result:
    """Run `program` on ids, [batch, steps], or on raw features, [batch, steps, features].

    Steps beyond `lengths` are ignored. `states` has the initial value of any state that does not start as zeros. With
    `logits_only`, the postprocessing is skipped and the outputs are the logits.
    """
    interpreter = Interpreter(program, inputs, lengths, states, execute_scan, observe_map)
    interpreter.run_stages(program.preprocessing + program.network)
    logits = interpreter.values[program.logits]
    if logits_only:
        return Result(logits, logits, interpreter.states)
    interpreter.run_stages(program.postprocessing)
    return Result(interpreter.values[program.output.node], logits, interpreter.states)


def compute_logits(program: ir.Program, sequence: Array) -> Array:
    """Return the last row of logits that one `sequence` produces: of its last step, or of its last run."""
    logits = run_program(program, sequence[None], np.array([len(sequence)]), logits_only=True).logits
    return logits.reshape(-1, logits.shape[-1])[-1]


def compute_outputs(program: ir.Program, logits: Array, sequence: Array) -> Array:
    """Return the output for one `sequence` if its network produces `logits`, which have a row for each run or step."""
    interpreter = Interpreter(program, sequence[None], np.array([len(sequence)]))
    interpreter.run_stages(program.preprocessing)
    logits = logits.reshape(-1, program.logits.width)
    interpreter.values[program.logits] = logits[None] if program.output.axis is ir.Axis.STEP else logits
    interpreter.run_stages(program.postprocessing)
    return interpreter.values[program.output.node][0]


def compute_initial_states(program: ir.Program, scan: ir.Scan) -> Values:
    """Return `scan.all_states` after the program's start token. If it has none, states are zeros and this is empty."""
    lookup = program.find_stage(ir.TokenLookup)
    if lookup is None or lookup.start_id is None:
        return {}
    values = {old: np.zeros(old.width, np.float32) for old in scan.all_states}
    values[lookup.result] = compute_token_indices(lookup, np.array(lookup.start_id))
    return {old: evaluate_node(new, values, program.weights) for old, new in scan.all_states.items()}


def compute_step_counts(frame: ir.Frame, lengths: Array) -> Array:
    """Return the number of steps that `frame` produces from sequences of `lengths`."""
    return np.broadcast_to(_evaluate_index(frame.step_count, {frame.length: lengths}), lengths.shape)


def compute_row_indices(frame: ir.Frame, lengths: Array) -> Array:
    """Return [batch, positions]: the row that `frame` reads at each position, up to the end of the longest sequence."""
    positions = np.arange(max(compute_step_counts(frame, lengths).max(), 1) * frame.size)
    indices = _evaluate_index(frame.row_index, {frame.length: lengths[:, None], frame.position: positions})
    return np.broadcast_to(indices, (len(lengths), len(positions))).astype(np.int32)


def compute_token_indices(lookup: ir.TokenLookup, ids: Array) -> Array:
    """Return `ids` with one more axis, which has the index of the token in each embedding table."""
    if lookup.affix_ids is None:
        return ids[..., None]
    words, shapes = np.divmod(ids, SHAPE_COUNT)
    vocabulary_size = len(lookup.affix_ids)
    is_known = words < vocabulary_size
    affix_ids = np.where(is_known, lookup.affix_ids.take(words, mode="clip"), words - vocabulary_size)
    suffixes, prefixes = np.divmod(affix_ids, lookup.prefix_count)
    return np.stack([np.where(is_known, words, UNKNOWN_ID), shapes, suffixes, prefixes], axis=-1)


class Interpreter:
    """Runs consecutive stages of a program on one batch. `run_program` describes the arguments."""

    def __init__(
        self,
        program: ir.Program,
        inputs: Array,
        lengths: Array,
        states: Values | None = None,
        execute_scan: ScanExecutor = execute_scan_in_numpy,
        observe_map: Observer | None = None,
    ) -> None:
        self.values: Values = {program.input.node: inputs}  # The results of the stages so far.
        self.lengths = np.asarray(lengths, np.int64)  # The step counts of the latest of those results.
        self.states = dict(states or {})  # Each scan replaces its initial states by its final ones.
        self._arrays = program.arrays
        self._execute_scan = execute_scan
        self._observe_map = observe_map

    def run_stages(self, stages: list[ir.Stage]) -> None:
        with np.errstate(all="ignore"):
            for stage in stages:
                self.values[stage.result] = self._run_stage(stage)

    def _run_stage(self, stage: ir.Stage) -> Array:
        match stage:
            case ir.Scan():
                result, states = self._execute_scan(stage, dict(self.values), self._arrays, self.lengths, self.states)
                self.states |= states
                return result
            case ir.Map():
                map_values = dict(self.values)
                result = evaluate_node(stage.output, map_values, self._arrays)
                if self._observe_map:
                    self._observe_map({node: map_values[node] for node in ir.iterate_nodes(stage)})
                return result
            case ir.Frame():
                return self._run_frame(stage, self.values[stage.source])
            case ir.TokenLookup():
                return self._run_token_lookup(stage, self.values[stage.source])
            case ir.Normalize():
                return self._run_normalize(stage, self.values[stage.source])
            case ir.Fork():
                self.lengths = self.lengths.repeat(len(stage.columns))
                runs = self.values[stage.source][:, :, stage.columns].transpose(0, 2, 1, 3)
                return runs.reshape(-1, *runs.shape[2:])
            case ir.Merge():
                return self.values[stage.source].reshape(-1, stage.result.width, stage.horizon).transpose(0, 2, 1)
            case ir.Argmax():
                return self.values[stage.source].argmax(axis=-1).astype(np.int32)
            case ir.Viterbi():
                return _decode_viterbi(self.values[stage.source], stage.transitions, self.lengths)
        raise TypeError(f"The interpreter has no rule for the stage {stage.name!r} of type {type(stage).__name__}.")

    def _run_frame(self, frame: ir.Frame, rows: Array) -> Array:
        batch_size, row_count, width = rows.shape
        unique_lengths, length_indices = np.unique(self.lengths, return_inverse=True)
        indices = compute_row_indices(frame, unique_lengths)
        positions = np.arange(indices.shape[1])
        if len(positions) != row_count or (indices != positions).any():
            flat_indices = indices[length_indices] + row_count * np.arange(batch_size)[:, None]
            rows = rows.reshape(-1, width).take(flat_indices, axis=0)
            if frame.edge is ir.EdgePolicy.ZEROS:
                rows[positions >= self.lengths[:, None]] = 0
        self.lengths = compute_step_counts(frame, self.lengths)
        return rows.reshape(batch_size, -1, frame.result.width)

    def _run_token_lookup(self, lookup: ir.TokenLookup, ids: Array) -> Array:
        if lookup.start_id is not None:
            ids = np.pad(ids, [(0, 0), (1, 0)], constant_values=lookup.start_id)
            self.lengths = self.lengths + 1
        return compute_token_indices(lookup, ids)

    def _run_normalize(self, stage: ir.Normalize, windows: Array) -> Array:
        origins = windows[:, -1:] * stage.mask
        deviations = windows - origins
        if stage.centered:
            shifts = deviations.mean(axis=1, keepdims=True) * stage.mask
            deviations -= shifts
            origins += shifts
        self.values[stage.origin] = origins
        if stage.scale is not None:
            assert stage.min_scales is not None
            scales = np.maximum(np.abs(deviations).mean(axis=1, keepdims=True) * stage.mask, stage.min_scales)
            self.values[stage.scale] = scales
            deviations /= scales
        return deviations


def _evaluate_index(root: Node, values: dict[Node, Any]) -> Any:
    """Return the value of a graph of integers."""
    for node in sort_topologically([root], values):
        if node.op is Op.CONSTANT:
            values[node] = int(node.value)
        elif node not in values:
            function = np.floor_divide if node.op is Op.DIVIDE else FUNCTIONS[node.op]
            values[node] = function(*(values[arg] for arg in node.args))
    return values[root]


def _decode_viterbi(logits: Array, transitions: Array, lengths: Array) -> Array:
    """Return the best path of each sequence, as int32 [batch, steps]."""
    batch_size, step_count, boundary = logits.shape
    transitions = transitions.astype(np.float32)
    incoming = np.ascontiguousarray(transitions.T)
    path_scores = np.full((batch_size, boundary + 1), FORBIDDEN, np.float32)
    path_scores[:, boundary] = 0
    backpointers = np.empty((step_count, batch_size, boundary + 1), np.min_scalar_type(boundary))
    backpointers[:] = np.arange(boundary + 1)  # A padded step passes the path through.
    for step in range(lengths.max()):
        active = np.flatnonzero(step < lengths)
        candidates = path_scores[active, None, :] + incoming
        best_previous = candidates.argmax(axis=2)
        step_scores = np.take_along_axis(candidates, best_previous[:, :, None], axis=2)[:, :, 0]
        step_scores[:, :boundary] += logits[active, step]
        step_scores[:, boundary] += FORBIDDEN
        # Scores are relative to the best, which keeps their precision over long sequences.
        path_scores[active] = step_scores - step_scores.max(axis=1, keepdims=True)
        backpointers[step, active] = best_previous

    path = np.empty((batch_size, step_count), np.int32)
    labels = (path_scores + transitions[:, boundary])[:, :boundary].argmax(axis=1)
    for step in reversed(range(step_count)):
        path[:, step] = labels
        labels = backpointers[step, np.arange(batch_size), labels]
    return np.minimum(path, boundary - 1)
