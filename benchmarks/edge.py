"""Quantised accuracy on full test sets, and sizes on a Cortex-M4: `python -m benchmarks.edge DATA_DIRECTORY`."""

import tempfile
from pathlib import Path

import click
import numpy as np

import rnnbuild
from benchmarks.accuracy import read_spec
from rnnbuild.compiler.backends.c.weights import build_weight_tables
from rnnbuild.compiler.budget import estimate_footprint
from rnnbuild.data.dataset import load_dataset
from rnnbuild.export.formats.base import ExportContext
from rnnbuild.export.long_streams import select_stream_states
from rnnbuild.export.registry import EXPORT_FORMATS
from rnnbuild.runs.sample import select_sample

NAMES = ("hapt_raw", "japanese_vowels", "sst2", "hapt_tiny")
FORMATS = ("tflite", "micro", "c")


def measure_spec(name: str, data: Path, work_directory: Path) -> list[str]:
    run = rnnbuild.fit(read_spec(name, data, work_directory), work_directory / "run", quiet=True)
    splits, head = load_dataset(run.spec, run.model.config.encoding).splits, run.model.head
    test = splits.pop("test")  # Test data calibrates nothing.
    sample = select_sample(head, splits)
    context = select_stream_states(
        ExportContext(run.model, run.spec.override(edge={"quantize": True}), sample, "model")
    )
    values = [f"{run.metrics['scores']['test']['metrics']['accuracy']:.4f}"]
    for format_name in FORMATS:
        export_format = EXPORT_FORMATS[format_name](context)
        (work_directory / export_format.paths[0]).parent.mkdir(exist_ok=True)
        export_format.write(work_directory)
        run_example = export_format.load(work_directory).run_one
        outputs = np.stack([run_example(test[np.array([n])])["probabilities"] for n in range(len(test))])
        values.append(f"{head.compute_metrics(outputs, test)['accuracy']:.4f}")
    before, after = (
        sum(table.values.nbytes for table in build_weight_tables(program))
        for program in (context.program, context.c_program)
    )
    estimated, measured = (
        estimate_footprint(run.model.config, context.spec.edge).parts,
        export_format.measure_footprint(work_directory).parts,
    )
    memories = [f"{sum(measured[memory].values()):,} ({sum(estimated[memory].values()):,})" for memory in measured]
    return [f"`{name}`", *values, f"{before / after:.2f}", *memories]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(data: Path, names: tuple[str, ...]) -> None:
    print("| Spec | Trained | TFLite | Micro | C | Weights, times smaller | Flash (estimate) | RAM (estimate) |")
    print("|---" * 8 + "|")
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as directory:
            print("|", " | ".join(measure_spec(name, data.absolute(), Path(directory))), "|", flush=True)


if __name__ == "__main__":
    main()
