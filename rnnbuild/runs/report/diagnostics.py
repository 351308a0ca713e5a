"""Gradient flow and memory in one recurrent layer. They are derived from the cell's graph, so any cell works."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rnnbuild.compiler.interpreter import evaluate_node
from rnnbuild.graph import Equations, nodes
from rnnbuild.graph.autodiff import compute_gradients
from rnnbuild.graph.nodes import Node, Op, sort_topologically
from rnnbuild.utils.arrays import Array

SAMPLED_STEPS = 24  # At which the Jacobian is measured.
MAX_PROBED_UNITS = 96
POWER_ITERATIONS = 25
FINITE_DIFFERENCE_STEP = 1e-6
MAX_LOG_NORM = 69  # About ln(1e30).
MIN_NORM = 1e-300

NodeValues = dict[Node, Array]


@dataclass
class LayerDiagnostics:
    gradient_decay: Array  # The gradient's norm at each distance before the last step, relative to that at distance 0.
    spectral_norms: Array  # The largest singular value of the state-to-state Jacobian, at each sampled step.
    time_constants: dict[str, Array]  # For each state: the steps in which each unit alone decays to 1/e.
    activations: dict[str, Array]  # For each gate, or else each state: [steps, units] on the first sequence.


class _CellStep:
    """One step of a cell and its vector-Jacobian product, in float64, on all states concatenated."""

    def __init__(self, equations: Equations, weights: Mapping[str, Array]) -> None:
        self.equations = equations
        self._weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
        self._input_reads = [node for node in equations.nodes if node.reads_buffer(nodes.Buffer.INPUT)]
        self._state_reads = [node for node in equations.nodes if node.reads_buffer(nodes.Buffer.STATE)]
        self._upstream_reads = [Node(Op.READ, state.width, offset=state.offset) for state in equations.states]
        new_states = [state.next_value for state in equations.states]
        gradients = compute_gradients(zip(new_states, self._upstream_reads, strict=True))
        self._state_gradients = {node: gradients[node] for node in self._state_reads if node in gradients}

    def compute_state(self, inputs: Array, state: Array) -> tuple[Array, NodeValues]:
        """Return the next state, and the value of every node."""
        values = dict.fromkeys(self._input_reads, inputs)
        values |= {node: state[:, node.offset : node.offset + node.width] for node in self._state_reads}
        new_state = np.zeros_like(state)
        for component in self.equations.states:
            columns = slice(component.offset, component.offset + component.width)
            new_state[:, columns] = evaluate_node(component.next_value, values, self._weights)
        return new_state, values

    def compute_state_gradient(self, values: NodeValues, upstream: Array) -> Array:
        """Return the gradient of the previous state, from `upstream`, which is that of the next state."""
        values = values | {node: upstream[:, node.offset : node.offset + node.width] for node in self._upstream_reads}
        result = np.zeros_like(upstream)
        for node, gradient in self._state_gradients.items():
            result[:, node.offset : node.offset + node.width] = evaluate_node(gradient, values, self._weights)
        return result


def diagnose_layer(equations: Equations, weights: Mapping[str, Array], inputs: Array) -> LayerDiagnostics:
    """Return the diagnostics of a cell on `inputs`, which are [sequences, steps, width] with no padding."""
    step = _CellStep(equations, weights)
    rng = np.random.default_rng(0)
    sequence_count, step_count, _ = inputs.shape
    with np.errstate(all="ignore"):
        states = [np.zeros((sequence_count, equations.state_width))]
        step_values = []
        for index in range(step_count):
            state, values = step.compute_state(inputs[:, index], states[-1])
            states.append(state)
            step_values.append(values)

        upstream = rng.standard_normal((sequence_count, equations.state_width))
        samples = rng.permutation(sequence_count * step_count)[:SAMPLED_STEPS]
        sequence_indices, step_indices = np.divmod(samples, step_count)
        sampled_inputs = inputs[sequence_indices, step_indices]
        sampled_states = np.stack(states)[step_indices, sequence_indices]
        return LayerDiagnostics(
            gradient_decay=_compute_gradient_decay(step, step_values, upstream),
            spectral_norms=_compute_spectral_norms(step, sampled_inputs, sampled_states),
            time_constants=_compute_time_constants(step, sampled_inputs, sampled_states),
            activations=_collect_activations(equations, step_values, states),
        )


def _compute_gradient_decay(step: _CellStep, step_values: list[NodeValues], upstream: Array) -> Array:
    """Return the median relative norm of the last state's gradient `upstream` as it is propagated back."""
    log_norms = [np.zeros(len(upstream))]
    for values in reversed(step_values[1:]):
        # The gradient is renormalised at each step, since its norm could overflow or underflow.
        upstream = step.compute_state_gradient(values, _normalize_rows(upstream))
        log_norms.append(log_norms[-1] + np.log(np.linalg.norm(upstream, axis=1) + MIN_NORM))
    return np.exp(np.clip(np.median(log_norms, axis=1), -MAX_LOG_NORM, MAX_LOG_NORM))


def _compute_spectral_norms(step: _CellStep, inputs: Array, states: Array) -> Array:
    """Return the Jacobian's largest singular value for each row, by power iteration.

    A finite difference multiplies by the Jacobian, and the graph's derivative by its transpose.
    """
    new_states, values = step.compute_state(inputs, states)
    direction: Array = np.random.default_rng(0).standard_normal((len(states), states.shape[1]))
    for _ in range(POWER_ITERATIONS):
        perturbed, _ = step.compute_state(inputs, states + FINITE_DIFFERENCE_STEP * _normalize_rows(direction))
        derivative = (perturbed - new_states) / FINITE_DIFFERENCE_STEP
        direction = step.compute_state_gradient(values, _normalize_rows(derivative))
    return np.linalg.norm(direction, axis=1)


def _compute_time_constants(step: _CellStep, inputs: Array, states: Array) -> dict[str, Array]:
    """Return each state's time constants, from the Jacobian's diagonal averaged over the rows."""
    row_values = [step.compute_state(inputs[row : row + 1], states[row : row + 1])[1] for row in range(len(states))]
    time_constants = {}
    for state in step.equations.states:
        units = state.offset + np.unique(np.linspace(0, state.width - 1, MAX_PROBED_UNITS).astype(int))
        one_hot = np.eye(states.shape[1])[units]
        diagonals = [(step.compute_state_gradient(values, one_hot) * one_hot).sum(axis=1) for values in row_values]
        retention = np.mean(np.abs(diagonals), axis=0)
        time_constants[state.name] = np.where(retention < 1, -1 / np.log(retention), np.inf)
    return time_constants


def _collect_activations(equations: Equations, step_values: list[NodeValues], states: list[Array]) -> dict[str, Array]:
    """Return each gate's values over the first sequence, or each state's if the cell has no gate."""
    gates: dict[str, Array] = {}
    for node in equations.nodes:
        if node.op is Op.SIGMOID and np.ndim(step_values[0].get(node, 0)) == 2:
            # A gate's weights come last in topological order, after those of any gate that its input passed through.
            names = (equations.get_gate_name(source) for source in reversed(sort_topologically(node.args)))
            name = next(filter(None, names), "unnamed").removesuffix("_peephole")
            title = f"second {name} gate" if f"{name} gate" in gates else f"{name} gate"
            gates[title] = np.stack([values[node][0] for values in step_values])
    if gates:
        return gates
    history = np.stack(states[1:])[:, 0]
    return {f"state {state.name}": history[:, state.offset : state.offset + state.width] for state in equations.states}


def _normalize_rows(rows: Array) -> Array:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + MIN_NORM)
