import itertools
import os
import re
import shlex
from pathlib import Path
from typing import Any

import click

from rnnbuild.cli.options import drop_unset_options
from rnnbuild.errors import RnnbuildError

LIST_OPTIONS = ("columns", "target", "time")


@click.command("init")
@click.argument("data", required=False)
@click.option("--example", metavar="NAME", help="Instead of DATA: a shipped example, such as vowels, with its data.")
@click.option("--out", metavar="SPEC", help="The file to write, or its directory. By default it is named after DATA.")
@click.option("--head", help="classify, regress, tag, language or forecast.")
@click.option("--target", help="The column to predict, or a comma-separated list.")
@click.option("--text", help="The text column.")
@click.option("--group", help="The column that names a row's subject or recording.")
@click.option("--time", help="The time column, or a comma-separated list of its components.")
@click.option("--columns", help="The comma-separated column names of a file with no header.")
@click.option("--window", type=int, help="The number of steps in each window of a long series.")
@click.option("--horizon", type=int, help="How many steps ahead to forecast.")
@click.option("--format", help="table, ts, conll, text, labelled or folders.")
@click.option("--encoding", help="The text encoding, if it is not UTF-8.")
@click.option("--decimal", help="The decimal mark, where the numbers do not show it.")
@click.option("--time-format", help="How times are written, where that is ambiguous.")
@click.option("--missing", help="How to handle a missing value: previous or drop.")
def init_spec(data: str | None, example: str | None, out: str | None, **options: Any) -> None:
    """Inspect DATA, and write and print a runnable spec. An error names any option that is needed."""
    from rnnbuild.spec.examples import copy_example
    from rnnbuild.utils.atomic_write import replace_file

    source = data or example
    if not source or (example and (data or drop_unset_options(options))):
        raise click.UsageError("Pass DATA, or --example NAME with no option other than --out.")
    path = _find_unused_path(source, out)
    directory = path.absolute().parent
    text = copy_example(example, directory) if example else _generate_spec_text(source, directory, **options)
    with replace_file(path) as file:
        file.write_text(text, "utf-8", "backslashreplace")
    click.echo(text, nl=False)
    click.echo(f"\nWrote {path}\nNext: rnnbuild fit {shlex.quote(str(path))}", err=True)


def _find_unused_path(source: str, out: str | None) -> Path:
    """Return the path of the new spec: `out`, or a file in that directory that is named after `source`."""
    stem = re.sub(r"[^\w-]+", "", Path(source).absolute().name.split(".")[0]) or "spec"
    directory = Path(out or "")
    is_directory = directory.is_dir() or str(out).endswith(("/", os.sep))
    numbered = (directory / f"{stem}-{number}.yaml" for number in itertools.count(2))
    for path in itertools.chain([directory / f"{stem}.yaml"], numbered) if is_directory else [directory]:
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return path
    raise RnnbuildError(f"{out} already exists. Choose another name.")


def _generate_spec_text(data: str, directory: Path, head: str | None, horizon: int | None, **options: Any) -> str:
    from rnnbuild.data.autodetect.spec_template import generate_spec

    data_options = drop_unset_options(options)
    data_options |= {name: data_options[name].split(",") for name in LIST_OPTIONS if "," in data_options.get(name, "")}
    try:
        return generate_spec(data, directory, head, horizon, data_options)
    except RnnbuildError as error:  # There is no spec yet, so the message names flags instead of keys.
        key_pattern = rf"`data\.({'|'.join(options)})`"
        raise RnnbuildError(re.sub(key_pattern, lambda match: f"--{match[1].replace('_', '-')}", str(error))) from None
