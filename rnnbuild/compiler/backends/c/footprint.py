"""The flash and RAM of the C on a Cortex-M4: measured by linking it, or estimated with no compiler and no weights."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rnnbuild.compiler.backends.c.costs import CODE, STACK
from rnnbuild.compiler.backends.c.preprocessing import SeriesInputCode, has_window_scaling
from rnnbuild.compiler.backends.c.source import Source
from rnnbuild.compiler.backends.c.toolchain import measure_linked_size
from rnnbuild.compiler.ir import EMBEDDING_TABLES, Unscale, Viterbi
from rnnbuild.graph.nodes import Op

TANH_TABLE_BYTES = 514  # In include/fixed/tanh.h.


class Footprint(NamedTuple):
    target: str  # The build that the sizes are for.
    parts: dict[str, dict[str, int]]  # The bytes of each part of `flash` and of `ram`.


def estimate_size(source: Source) -> Footprint:
    """Return the exact sizes of the data, with those of the code and the stack from the fitted `costs`."""
    counts, column = count_code_features(source), int(source.program.is_quantized)

    def sum_costs(costs: dict[str, tuple[int, int]]) -> int:
        return sum(costs[name][column] * count for name, count in counts.items() if name in costs)

    flash = compute_data_sizes(source) | {"code": sum_costs(CODE)}
    ram = source.workspace.compute_sizes(source.max_steps) | {"stack": sum_costs(STACK)}
    return Footprint(f"estimated for {_describe_build(source)}", {"flash": flash, "ram": ram})


def measure_size(source: Source, path: Path) -> Footprint:
    """Return the sizes of `source`, which has been written to `path`, after linking."""
    linked = measure_linked_size(path, source.entry_points)
    flash = compute_data_sizes(source)
    flash["code"] = linked.flash - sum(flash.values())
    ram = source.workspace.compute_sizes(source.max_steps)
    alignment_bytes = linked.workspace - sum(size for part, size in ram.items() if part != "window for push")
    ram["state"] += alignment_bytes
    ram["stack"] = linked.stack
    return Footprint(f"linked as {_describe_build(source)}", {"flash": flash, "ram": ram})


def compute_data_sizes(source: Source) -> dict[str, int]:
    """Return the bytes of constant data in each part of the model."""
    sizes: Counter[str] = Counter()
    for table in source.tables:
        sizes[_get_part_name(table.name)] += table.values.nbytes
    for table in source.tokenizer_code.tables:
        sizes["vocabulary"] += table.values.nbytes
    if source.program.is_quantized and _has_activation(source):
        sizes["tables"] += TANH_TABLE_BYTES
    if isinstance(source.input, SeriesInputCode):
        sizes["tables"] += source.input.table_bytes
    return dict(sizes)


def count_code_features(source: Source) -> Counter[str]:
    """Return how often the code has each feature that `costs` may list."""
    program, plan = source.program, source.program.stream_plan
    counts = Counter({str(name): count for name, count in source.network.op_counts.items()})
    counts["scan"] = len(program.scans)
    pooling_kinds = [scan.pooling.kind for scan in program.scans if scan.pooling]
    counts.update(f"{kind} pool" for kind in pooling_kinds)
    ops = {node.op for node in program.network_nodes}
    unscale, tokenizer = program.find_stage(Unscale), program.input.tokenizer
    stores_states, reads_utf8 = source.workspace.stored_state_count > 0, source.interface.reads_utf8
    features: dict[str, object] = {
        "base": True,
        source.output.cost_name: True,
        "viterbi": program.find_stage(Viterbi),
        "stream": program.has_firmware_step,
        "patches": program.patch_size > 1,
        "several targets": len(program.output.targets) > 1,
        "several horizons": program.output.horizon > 1,
        "window scaling": has_window_scaling(program),
        "lower bounds": unscale and unscale.table.lower_bounds is not None,
        "stored states": stores_states,
        "staggered states": program.has_firmware_step and plan.state_count > 1,
        "phases": stores_states and plan.phase_count > 1,
        "streamed patches": stores_states and program.patch_size > 1,
        "stored window": program.has_stored_window_step,
        "any activation": _has_activation(source),
        "any running mean": {"mean", "attention"}.intersection(pooling_kinds),
        **{f"any {op}": op in ops for op in (Op.EXP, Op.SQRT, Op.DIVIDE, Op.REDUCE_SUM)},
    }
    if tokenizer:
        features |= {
            "ids": True,
            "text": reads_utf8,
            "lowercase": reads_utf8 and tokenizer.lowercase,
            "accents": reads_utf8 and tokenizer.accents,
            "spelling": tokenizer.suffixes,
            "tagged text": tokenizer.kind == "tagged",
        }
    counts.update(name for name, is_present in features.items() if is_present)
    return counts


def _has_activation(source: Source) -> bool:
    return any(node.op in (Op.TANH, Op.SIGMOID) for node in source.program.network_nodes)


def _get_part_name(table_name: str) -> str:
    """Return the part of the model that a table belongs to."""
    prefix = table_name.partition("_")[0]
    if layer := re.fullmatch(r"layer(\d+)", prefix):
        return f"layer {layer[1]}"
    if prefix == EMBEDDING_TABLES[0]:
        return "embedding"
    if prefix in (*EMBEDDING_TABLES, "word"):
        return "spelling"
    return "tables" if prefix == "target" else "head"


def _describe_build(source: Source) -> str:
    is_quantized = source.program.is_quantized
    calls = " and ".join(source.entry_points)
    if source.program.stream_plan.has_push:
        calls += f", with the window of {source.name}_{'push_counts' if is_quantized else 'push'}"
    return f"{'quantised' if is_quantized else 'float'} C on a Cortex-M4 (gcc -Os, calling {calls})"
