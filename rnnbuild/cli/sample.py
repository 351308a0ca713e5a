from typing import Any

import click

import rnnbuild
from rnnbuild.cli.options import drop_unset_options, model_argument


@click.command("sample")
@model_argument
@click.option("--prompt", help="The text to continue.")
@click.option("--length", type=int, help="How many tokens to generate. By default 200.")
@click.option("--temperature", type=float, help="Divides the logits. 0 selects the most probable token.")
@click.option("--top-k", type=int, help="Sample from this many of the most probable tokens.")
@click.option("--top-p", type=float, help="Sample from the most probable tokens, up to this total probability.")
@click.option("--seed", type=int, help="Makes the text reproducible.")
def sample_text(model: str | None, **options: Any) -> None:
    """Generate text with a language model."""
    for chunk in rnnbuild.load(model).stream_sample(**drop_unset_options(options)):
        click.echo(chunk, nl=False)
    click.echo()
