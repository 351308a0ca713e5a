"""Checks a model against its device's flash and RAM budgets, before it is trained."""

from bisect import bisect_left
from collections.abc import Mapping

from rnnbuild.compiler.backends.c import Source
from rnnbuild.compiler.backends.c.footprint import Footprint, estimate_size
from rnnbuild.compiler.lowering import lower_model, plan_stream
from rnnbuild.compiler.passes.quantize import quantize_program
from rnnbuild.compiler.sensor_counts import get_stated_counts
from rnnbuild.errors import RnnbuildError
from rnnbuild.model.config import ModelConfig
from rnnbuild.spec import Spec
from rnnbuild.spec.edge import Edge, format_bytes

LISTED_COMPONENT_COUNT = 3
RAM_ADVICE = {  # For a component without which the budget would be met.
    "window for push": "Firmware that never calls `push` can omit its window with `edge.stream_functions: [step]`.",
    "window for step": "Firmware that never calls `step` can omit its window with `edge.stream_functions: [push]`.",
    "states for step": "Firmware that never calls `step` can omit its states with `edge.stream_functions: [push]`.",
}


def estimate_footprint(config: ModelConfig, edge: Edge) -> Footprint:
    """Return the estimated footprint of the C export, which is the smallest."""
    assert edge.max_steps
    program = lower_model(config, edge=edge)
    if edge.quantize:
        program = quantize_program(program, None)
    return estimate_size(Source(program, "model", edge.max_steps))


def describe_excesses(edge: Edge, component_sizes: Mapping[str, Mapping[str, int]]) -> list[str]:
    """Return sentences about each exceeded budget. `component_sizes` has bytes by component, for `flash` and `ram`."""
    sentences = []
    for memory, budget in edge.budgets.items():
        sizes = component_sizes.get(memory, {})
        if (total := sum(sizes.values())) <= budget:
            continue
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:LISTED_COMPONENT_COUNT]
        breakdown = ", ".join(f"{name} {format_bytes(sizes[name])}" for name in largest if sizes[name])
        sentences.append(
            f"It needs {format_bytes(total)} where `edge.{memory}` allows {format_bytes(budget)} ({breakdown})."
        )
        sentences += (advice for name, advice in RAM_ADVICE.items() if total - sizes.get(name, 0) <= budget)
    return sentences


def require_within_budget(spec: Spec, config: ModelConfig) -> None:
    """Raise if `spec.edge` is invalid for the model, or if the estimated footprint exceeds a budget."""
    get_stated_counts(config.encoding.features, spec.edge)
    plan_stream(config, spec.edge)
    if not spec.edge.budgets:
        return
    footprint = estimate_footprint(config, spec.edge)
    if excesses := describe_excesses(spec.edge, footprint.parts):
        advice = _suggest_changes(spec, config) or [
            "No width would fit, even quantised: shrink the largest components."
        ]
        raise RnnbuildError(" ".join([f"The model will not fit, as {footprint.target}.", *excesses, *advice]))


def _suggest_changes(spec: Spec, config: ModelConfig) -> list[str]:
    """Return a sentence for each set of options that meets the budgets: as specified but narrower, and quantised."""
    sentences = []
    for quantize in sorted({spec.edge.quantize, True}):
        units = _find_max_units(spec.override(edge={"quantize": quantize}), config)
        if units is None:
            continue
        options = [] if quantize == spec.edge.quantize else ["`edge.quantize: true`"]
        if units < max(spec.model.widths):
            options.append(f"`model.units: {units}`")
        sentences.append(f"It would fit with {' and '.join(options)}.")
    return sentences


def _find_max_units(spec: Spec, config: ModelConfig) -> int | None:
    """Return the largest limit on each layer's units that meets the budgets, or None if there is none."""

    def is_over_budget(max_units: int) -> bool:
        narrower = spec.override(model={"units": [min(max_units, units) for units in spec.model.widths]})
        footprint = estimate_footprint(ModelConfig.from_spec(narrower, config.encoding), spec.edge)
        return bool(describe_excesses(spec.edge, footprint.parts))

    min_units = max(2, (spec.model.gates.rank or 0) + 1)
    candidates = range(min_units, max(spec.model.widths) + 1)
    fitting_count = bisect_left(candidates, True, key=is_over_budget)
    return candidates[fitting_count - 1] if fitting_count else None
