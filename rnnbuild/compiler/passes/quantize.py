"""Quantises the network: 8-bit matrices, and a 16-bit Q format for every other value, calibrated on examples."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from rnnbuild.compiler.fixed_point import MULTIPLIER_BITS, choose_frac_bits, quantize_matrix
from rnnbuild.compiler.interpreter import Values, execute_scan_in_numpy, run_program
from rnnbuild.compiler.ir import Map, Program, Scan
from rnnbuild.compiler.passes.floating_point import find_floating_nodes
from rnnbuild.compiler.synthetic_inputs import make_range_probes
from rnnbuild.data.coverage import get_feature_ranges
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.data.sample import Sample
from rnnbuild.errors import RnnbuildError
from rnnbuild.graph.nodes import Node, Op
from rnnbuild.utils.arrays import Array

HEADROOM = 2  # A format can represent at least this many times the largest calibrated magnitude.
MIN_INPUT_RANGE = 8  # In standard deviations, before headroom.
ACTIVATION_FRAC_BITS = 15
# A stream is longer than any example, and an LSTM's cell state may grow throughout, so ranges allow for some growth.
STREAM_STEPS = 2000
MAX_RANGE_GROWTH = 8
# On synthetic inputs a state may diverge, so they widen a range by at most `MAX_RANGE_GROWTH`, or up to this value.
PROBE_RANGE_LIMIT = 32
BATCH_STEPS = 20_000

# The largest magnitude of each node and, by matrix name, of each matmul before its columns' multipliers.
type Ranges = dict[Node | str, float]


def quantize_program(program: Program, examples: Examples | None) -> Program:
    """Return `program` quantised. Without calibration `examples`, the result is valid only for its sizes."""
    matrices = {name: quantize_matrix(weight) for name, weight in program.weights.items() if weight.ndim == 2}
    weights = program.weights | {name: matrix.values * matrix.scales for name, matrix in matrices.items()}
    program = replace(program, weights=weights, matrices=matrices, floating_nodes=find_floating_nodes(program))
    ranges: Ranges = defaultdict(lambda: 1.0) if examples is None else _calibrate_ranges(program, examples)
    matrices = {
        name: replace(matrix, sum_frac_bits=choose_frac_bits(HEADROOM * ranges[name]))
        for name, matrix in matrices.items()
    }
    return replace(program, matrices=matrices, frac_bits=_assign_frac_bits(program, ranges))


def _calibrate_ranges(program: Program, examples: Examples) -> Ranges:
    inputs = examples.inputs
    if not inputs.lengths.any():
        raise RnnbuildError("The calibration data is empty, so the model cannot be quantised.")
    if not np.isfinite(inputs.flatten()).all():
        raise RnnbuildError("The calibration data contains an infinite or missing value, so it cannot be used.")
    ranges = _measure_ranges(program, (inputs[indices] for indices in examples.sort_into_batches(BATCH_STEPS)))
    if not np.isfinite(list(ranges.values())).all():
        raise RnnbuildError("On the calibration data a value inside the model is infinite, so it cannot be quantised.")
    limits = {key: MAX_RANGE_GROWTH * magnitude for key, magnitude in ranges.items()}

    def widen_ranges(batch: Array, min_limit: float) -> None:
        for key, magnitude in _measure_ranges(program, [Ragged.from_sequences(list(batch), batch.dtype.type)]).items():
            limit = math.inf if key is program.network_input else max(limits[key], min_limit)
            ranges[key] = max(ranges[key], min(float(np.nan_to_num(magnitude)), limit))

    feature_ranges = None
    if isinstance(examples, Sample):
        feature_ranges = examples.feature_ranges
    elif program.input.features:
        feature_ranges = get_feature_ranges(inputs)
    widen_ranges(make_range_probes(program, int(inputs.lengths.max()), feature_ranges), PROBE_RANGE_LIMIT)
    if program.is_streaming:
        widen_ranges(inputs.flatten()[None, : STREAM_STEPS * program.patch_size], 0)
    return ranges


def _measure_ranges(program: Program, batches: Iterable[Ragged]) -> Ranges:
    ranges: Ranges = defaultdict(float)
    network_nodes = set(program.network_nodes)
    column_factors = {name: matrix.multipliers / 2**MULTIPLIER_BITS for name, matrix in program.matrices.items()}

    def update_ranges(values: Values) -> None:
        for node in network_nodes.intersection(values):
            magnitudes = np.abs(values[node])
            ranges[node] = magnitudes.max(initial=ranges[node])
            if node.op is Op.MATMUL:
                ranges[node.name] = (magnitudes / column_factors[node.name]).max(initial=ranges[node.name])

    execute_scan = partial(execute_scan_in_numpy, observe=update_ranges)
    for batch in batches:
        run_program(program, batch.to_padded(), batch.lengths, None, execute_scan, update_ranges, logits_only=True)
    return ranges


def _assign_frac_bits(program: Program, ranges: Ranges) -> dict[Node, int]:
    # A cell that divides by small values magnifies the input's rounding error, so there precision comes before range.
    input_range = max(ranges[program.network_input], 1 if program.floating_nodes else MIN_INPUT_RANGE)
    frac_bits = {program.network_input: choose_frac_bits(HEADROOM * input_range)}
    # A placeholder has the format of the node that defines it.
    definitions = {old: new for scan in program.scans for old, new in scan.states.items()}
    definitions |= {stage.result: stage.output for stage in program.network if isinstance(stage, Map | Scan)}

    def get_frac_bits(node: Node, visited: frozenset[Node] = frozenset()) -> int:
        if node in frac_bits:
            return frac_bits[node]
        if node in definitions and node not in visited:  # A state may be set to itself.
            return get_frac_bits(definitions[node], visited | {node})
        match node.op:
            case Op.CONSTANT:
                return choose_frac_bits(abs(node.value))
            case Op.VECTOR:
                return choose_frac_bits(np.abs(program.weights[node.name]).max())
            case Op.LOOKUP:
                return program.matrices[node.name].frac_bits
            case Op.TANH | Op.SIGMOID:
                return ACTIVATION_FRAC_BITS
            case Op.SLICE | Op.BROADCAST:
                return get_frac_bits(node.args[0], visited)
        return choose_frac_bits(HEADROOM * ranges[node])

    for node in (*program.network_nodes, *definitions):
        frac_bits[node] = get_frac_bits(node)
    return frac_bits
