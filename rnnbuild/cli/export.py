from collections.abc import Callable
from typing import Any

import click

import rnnbuild
from rnnbuild.cli.options import drop_unset_options
from rnnbuild.cli.output import MEMORY_TITLES, print_named_rows
from rnnbuild.export.registry import EXPORT_FORMATS


def _add_format_flags[F: Callable[..., Any]](function: F) -> F:
    for name, entry in reversed(EXPORT_FORMATS.items()):
        function = click.option(f"--{name.replace('_', '-')}", is_flag=True, help=entry.description)(function)
    return function


@click.command("export")
@click.argument("run", required=False)
@_add_format_flags
@click.option("--quantize/--no-quantize", default=None, help="8-bit weights, in all but a SavedModel.")
@click.option("--tolerance", type=float, help="The largest loss in the metric from quantisation, such as 0.02.")
@click.option("--flash", metavar="SIZE", help="The flash budget, such as 64KiB.")
@click.option("--ram", metavar="SIZE", help="The RAM budget.")
@click.option("--max-steps", type=int, help="The longest sequence that C and Micro allocate memory for.")
@click.option("--input-scale", metavar="NUMBER", help="The value of one sensor count, such as 1/16384.")
@click.option("--input-offset", metavar="NUMBER", help="The input value at a sensor count of 0.")
@click.option("--stream-states", metavar="N|window", help="How many staggered states step uses for sliding windows.")
@click.option("--name", help="The prefix of files and names in C and Micro. By default, model.")
@click.option("--out", metavar="DIR", help="The output directory. By default export/ in the run.")
def export_run(run: str | None, out: str | None, **options: Any) -> None:
    """Export a run, and verify each file against it."""
    from rnnbuild.runs.run import Run

    if not isinstance(predictor := rnnbuild.load(run), Run):
        raise rnnbuild.RnnbuildError(f"{run} is already an export. Name the run that it came from.")
    manifest = predictor.export(out, **drop_unset_options(options))
    files = manifest["files"].values()
    metric = next(iter(manifest["trained"]))
    rows = {"trained model": {"size": "", metric: manifest["trained"][metric]}}
    for file in files:
        title = f"{file['path']} (quantised)" if file["quantized"] else file["path"]
        rows[title] = _format_file_row(file, metric)
    print_named_rows("", rows)
    click.echo()
    for file in files:
        if not file["verified"]:
            click.echo(f"{file['path']} is not verified. {file['to_verify']}")
        if "memory_for" in file:
            click.echo(f"The memory of {file['path']} is {file['memory_for']}.")
    if manifest["no_step"]:
        click.echo(f"There is no step interface, since {manifest['no_step']}.")
    if offsets := manifest.get("offsets"):
        click.echo(
            "float32 cannot resolve some columns, so the exported tensors contain each value minus its offset: "
            f"{', '.join(f'{name} {offset!r}' for name, offset in offsets.items())}. "
            "run.py applies the offsets; other callers must."
        )
    click.echo(f"{_describe_sample(manifest)} Saved in {out or predictor.path / 'export'}")
    if manifest["outdated"]:
        click.echo(
            f"These files are from another model, and were not changed: {', '.join(manifest['outdated'])}", err=True
        )


def _describe_sample(manifest: dict[str, Any]) -> str:
    from rnnbuild.data.sample import format_example_count

    scored = f"Scored on {format_example_count(manifest['scored_on'], manifest['scored_split'])}."
    if other_count := manifest["verified_on"] - manifest["scored_on"]:
        return f"{scored} Outputs were also compared on {other_count:,} more from training."
    return scored


def _format_file_row(file: dict[str, Any], metric: str) -> dict[str, Any]:
    from rnnbuild.spec.edge import format_bytes

    row = {"size": format_bytes(file["bytes"]), metric: "not verified"}
    if file["verified"]:
        row[metric] = file["metrics"][metric]
        row["largest difference"] = file["largest_difference"]
        row["latency"] = f"{file['latency_ms']:.2f} ms"
    return row | {title: format_bytes(file[memory]) for memory, title in MEMORY_TITLES.items() if memory in file}
