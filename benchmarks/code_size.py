"""Fits the costs in `rnnbuild/compiler/backends/c/costs.py`: `python -m benchmarks.code_size [--write]`.

Links random models for a Cortex-M4, fits on some, and reports the error of the whole estimate on the others.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import nnls

from rnnbuild.compiler.backends.c import Source, costs
from rnnbuild.compiler.backends.c.footprint import Footprint, count_code_features, estimate_size, measure_size
from rnnbuild.compiler.ir import Program
from rnnbuild.compiler.lowering import lower_model
from rnnbuild.compiler.passes.quantize import quantize_program
from rnnbuild.compiler.synthetic_inputs import generate_synthetic_input
from rnnbuild.data.examples import Examples, Ragged
from rnnbuild.layers import Network
from rnnbuild.spec.edge import Edge
from tests.support.random_models import generate_model_config

FITTED_COUNT, HELD_OUT_COUNT = 500, 200
MAX_STEPS = 32
COSTS_DOCSTRING = '''"""The bytes that each feature of the code adds on a Cortex-M4, in float and quantised.

Fitted by `python -m benchmarks.code_size --write`. Run that after changing the kernels or the templates.
"""
'''


class Measurement(NamedTuple):
    feature_counts: Counter[str]
    estimated: Footprint  # Without weights.
    linked: Footprint


def measure_program(untrained: Program, trained: Program) -> Measurement:
    untrained_source, source = Source(untrained, "model", MAX_STEPS), Source(trained, "model", MAX_STEPS)
    with tempfile.TemporaryDirectory() as directory:
        for name, text in source.render_files().items():
            Path(directory, name).write_text(text)
        linked = measure_size(source, Path(directory, "model.c"))
    return Measurement(count_code_features(untrained_source), estimate_size(untrained_source), linked)


def measure_random_model(seed: int) -> tuple[Measurement, Measurement]:
    """Return the measurements of one model, in float and quantised."""
    config = generate_model_config(np.random.default_rng(seed))
    edge = Edge(stream_states="window") if config.encoding.features and seed % 4 == 0 else Edge()
    untrained = lower_model(config, edge=edge)
    trained = lower_model(config, Network(config, seed).get_named_weights(), edge)
    inputs = generate_synthetic_input(trained, MAX_STEPS)
    calibrated = quantize_program(trained, Examples(Ragged.from_sequences([inputs], inputs.dtype.type)))
    return measure_program(untrained, trained), measure_program(quantize_program(untrained, None), calibrated)


def fit_costs(
    measurements: Sequence[Measurement], names: list[str], memory: str, part: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cost in `part` of each of `names`, and the held-out relative errors of the stored and fitted costs."""
    counts = np.array([[measurement.feature_counts[name] for name in names] for measurement in measurements])
    estimated = np.array([sum(measurement.estimated.parts[memory].values()) for measurement in measurements])
    linked = np.array([sum(measurement.linked.parts[memory].values()) for measurement in measurements])
    exact = estimated - [measurement.estimated.parts[memory][part] for measurement in measurements]
    solution, _ = nnls((counts / linked[:, None])[:FITTED_COUNT], (1 - exact / linked)[:FITTED_COUNT])
    fitted_costs = np.rint(solution).astype(int)
    stored_errors, fitted_errors = (np.abs(sizes / linked - 1) for sizes in (estimated, exact + counts @ fitted_costs))
    return fitted_costs, stored_errors[FITTED_COUNT:], fitted_errors[FITTED_COUNT:]


@click.command(help=__doc__)
@click.option("--write", is_flag=True, help="Replace the stored costs.")
def main(write: bool) -> None:
    with ProcessPoolExecutor() as pool:
        pairs = list(pool.map(measure_random_model, range(FITTED_COUNT + HELD_OUT_COUNT)))
    names = sorted({name for pair in pairs for measurement in pair for name in measurement.feature_counts})
    text = COSTS_DOCSTRING
    for table, memory, part in (("CODE", "flash", "code"), ("STACK", "ram", "stack")):
        columns = []
        for number_format, measurements in zip(("float", "quantised"), zip(*pairs, strict=True), strict=True):
            fitted_costs, stored_errors, fitted_errors = fit_costs(measurements, names, memory, part)
            columns.append(fitted_costs.tolist())
            errors = fitted_errors if write else stored_errors
            summary = f"median error {np.median(errors):.1%}, largest {errors.max():.1%}"
            print(f"{number_format} {memory}: {summary}, {np.mean(errors <= 0.1):.1%} within 10%")
        rows = (f'    "{name}": {tuple(pair)},\n' for name, *pair in zip(names, *columns, strict=True) if any(pair))
        text += f"\n{table} = {{\n{''.join(rows)}}}\n"
    if write:
        Path(costs.__file__).write_text(text)


if __name__ == "__main__":
    main()
