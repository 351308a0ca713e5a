import shlex
from collections import Counter
from typing import Any

import click

import rnnbuild
from rnnbuild.cli.options import settings_option
from rnnbuild.cli.output import print_table
from rnnbuild.utils.signals import handle_termination

MAX_ROWS = 10  # In addition to the trials on the Pareto front of score and size.


@click.command("tune")
@click.argument("spec")
@click.option("--trials", type=click.IntRange(min=1), help="The total number of trials in the search. By default 30.")
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), help="The time limit.")
@click.option("--storage", metavar="URL", help="A database that workers share. By default a file in DIR.")
@click.option("--out", metavar="DIR", help="The directory for best.yaml. By default ./tuning/ and the spec's name.")
@settings_option
@handle_termination()
def tune_spec(spec: str, **options: Any) -> None:
    """Search for a better spec, within the edge budget. Run it again to resume."""
    results = rnnbuild.tune(spec, **options)
    from rnnbuild.spec.edge import format_bytes
    from rnnbuild.training.tuning.search import format_settings

    scored_trials = [trial for trial in results["trials"] if trial["score"] is not None]
    rows = []
    for rank, trial in enumerate(scored_trials):
        is_pareto_optimal = all(trial["flash"] < better["flash"] for better in scored_trials[:rank])
        if is_pareto_optimal or rank < MAX_ROWS or not trial["settings"]:
            title = f"{trial['trial']}: {format_settings(trial['settings'])}"
            flash = format_bytes(trial["flash"]) + (" *" if is_pareto_optimal else "")
            rows.append((title, trial["score"], flash, f"{trial['seconds']:.1f} s"))
    print_table(["trial", f"validation {results['metric']}", "flash as C", "training"], rows)
    status_counts = Counter(trial["note"].partition(":")[0] or "finished" for trial in results["trials"])
    summary = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    click.echo(f"\n* No better trial is as small. Trials: {summary}.")
    click.echo(f"Next: rnnbuild fit {shlex.quote(str(results['best']))}")
