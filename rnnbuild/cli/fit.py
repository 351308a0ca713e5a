import shlex
import signal
from typing import Any

import click

import rnnbuild
from rnnbuild.cli.options import settings_option
from rnnbuild.cli.output import print_named_rows
from rnnbuild.utils.signals import handle_termination

STOP_MESSAGES = {
    "epochs": "Finished",
    "patience": "Stopped early, as the validation score no longer improved,",
    "max_minutes": "Stopped at `train.max_minutes`",
    "interrupted": "Interrupted",
}


@click.command("fit")
@click.argument("spec")
@click.option("--out", metavar="RUN", help="The run directory to create. By default a new one under ./runs.")
@click.option("--resume", is_flag=True, help="Continue the same command from its last checkpoint.")
@click.option("--tensorboard", metavar="DIR", help="Also write each epoch's metrics there, for TensorBoard.")
@settings_option
@handle_termination()
def fit_spec(spec: str, **options: Any) -> None:
    """Train the model that SPEC describes."""
    if (run := rnnbuild.fit(spec, **options)) is None:
        return  # Only the chief of several workers has a run.
    metrics = run.metrics
    rows = {}
    for split, scores in metrics["scores"].items():
        rows[split] = scores["metrics"] | {"examples": scores["examples"]}
        rows[f"{split} baseline ({metrics['baseline']})"] = scores["baseline"]
    stop_message = STOP_MESSAGES[metrics["ended"]]
    click.echo(f"{stop_message} after {metrics['seconds']:.1f} s. Kept epoch {metrics['best_epoch']}.\n")
    print_named_rows("", rows)
    click.echo(f"\nSaved {run.path}, with report.html\nNext: rnnbuild export {shlex.quote(str(run.path))} --tflite")
    if metrics["ended"] == "interrupted":
        raise SystemExit(128 + signal.SIGINT)
