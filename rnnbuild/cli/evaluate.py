import click

import rnnbuild
from rnnbuild.cli.options import make_data_option, model_argument, read_settings_option
from rnnbuild.cli.output import print_json_lines, print_named_rows

MAX_ROWS = 50


@click.command("evaluate")
@model_argument
@make_data_option("A file with targets. By default the test split, or else validation.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@read_settings_option
def evaluate_model(model: str | None, settings: tuple[str, ...], data: str | None, as_json: bool) -> None:
    """Evaluate a run or an export, also by class and by group."""
    predictor = rnnbuild.load(model, settings=settings)
    report = predictor.evaluate(data)
    if as_json:
        print_json_lines([report])
        return
    print_named_rows("", {data or report["part"]: report["metrics"] | {"examples": report["examples"]}})
    class_title = "class" if predictor.spec.task.has_labels else "column"
    for title, rows in ((class_title, report.get("by_class")), ("group", report.get("by_group"))):
        if rows:
            click.echo()
            print_named_rows(title, dict(list(rows.items())[:MAX_ROWS]))
            if len(rows) > MAX_ROWS:
                click.echo(f"{len(rows) - MAX_ROWS:,} more are listed by --json.")
