import click

import rnnbuild
from rnnbuild.cli.options import model_argument, read_input_lines
from rnnbuild.cli.output import print_json_lines


@click.command("score")
@model_argument
def score_lines(model: str | None) -> None:
    """Print the log-probability of each line of standard input."""
    predictor = rnnbuild.load(model)
    for lines in read_input_lines():
        print_json_lines(predictor.score(lines))
