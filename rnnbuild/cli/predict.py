import itertools

import click

import rnnbuild
from rnnbuild.cli.options import make_data_option, model_argument, read_input_lines, read_settings_option
from rnnbuild.cli.output import print_json_lines


@click.command("predict")
@model_argument
@make_data_option("A file like the training data. It needs no target column.")
@read_settings_option
def predict_examples(model: str | None, settings: tuple[str, ...], data: str | None) -> None:
    """Print a prediction for each example, as JSON Lines.

    Without --data, a text model reads a text from each line of standard input.
    """
    predictor = rnnbuild.load(model, settings=settings)
    if data is None and not predictor.spec.reads_text:
        raise rnnbuild.RnnbuildError("This model reads a series. Name a file with --data.")
    if data is not None:
        print_json_lines(predictor.predict(data))
        return
    line_numbers = itertools.count(1)
    for lines in read_input_lines():
        predictions = zip(predictor.predict(lines), line_numbers, strict=False)
        print_json_lines(prediction | {"rows": [number, number]} for prediction, number in predictions)
