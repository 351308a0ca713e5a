from typing import TYPE_CHECKING

import click

from rnnbuild.cli.options import settings_option
from rnnbuild.cli.output import MEMORY_TITLES, print_named_rows, print_table

if TYPE_CHECKING:
    from rnnbuild.data.dataset import Dataset
    from rnnbuild.model.config import ModelConfig
    from rnnbuild.spec.edge import Edge

MAX_LABEL_ROWS = 30


@click.command("check")
@click.argument("spec_file", metavar="SPEC")
@settings_option
def check_spec(spec_file: str, settings: tuple[str, ...]) -> None:
    """Check SPEC and its data, and show what would be trained."""
    from rnnbuild.spec import load_spec

    spec = load_spec(spec_file, settings)  # Before the slower imports, so that an error in the spec appears sooner.
    from rnnbuild.compiler.budget import require_within_budget
    from rnnbuild.training.setup import prepare_training

    setup = prepare_training(spec)
    _print_dataset(setup.dataset)
    _print_weight_counts(setup.config)
    _print_footprint(setup.config, setup.spec.edge)
    for finding in setup.findings:
        click.echo(f"- {finding}")
    if not setup.findings:
        click.echo("No problems were found in the data.")
    require_within_budget(setup.spec, setup.config)


def _print_dataset(dataset: Dataset) -> None:
    from rnnbuild.data.validation import count_labels, summarize_splits

    print_named_rows("split", summarize_splits(dataset))
    if label_counts := count_labels(dataset):
        click.echo()
        print_named_rows("label", dict(list(label_counts.items())[:MAX_LABEL_ROWS]))
        if len(label_counts) > MAX_LABEL_ROWS:
            click.echo(f"and {len(label_counts) - MAX_LABEL_ROWS:,} more")
    click.echo()


def _print_weight_counts(config: ModelConfig) -> None:
    from rnnbuild.runs.weights import count_layer_weights

    counts = count_layer_weights(config)
    print_table(["layer", "weights"], [*counts.items(), ("all", sum(counts.values()))])
    click.echo()


def _print_footprint(config: ModelConfig, edge: Edge) -> None:
    from rnnbuild.compiler.budget import estimate_footprint
    from rnnbuild.spec.edge import format_bytes

    footprint = estimate_footprint(config, edge)
    click.echo(f"Memory, {footprint.target}:")
    for memory, components in footprint.parts.items():
        breakdown = ", ".join(f"{name} {format_bytes(size)}" for name, size in components.items() if size)
        budget = f" of {format_bytes(edge.budgets[memory])}" if memory in edge.budgets else ""
        click.echo(f"  {MEMORY_TITLES[memory]}: {format_bytes(sum(components.values()))}{budget} ({breakdown})")
    click.echo()
