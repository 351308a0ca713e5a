"""Arguments, options and standard input that several commands share."""

import codecs
import sys
from collections.abc import Iterator
from typing import Any

import click

from rnnbuild.errors import RnnbuildError

STDIN_CHUNK_BYTES = 1 << 20

model_argument = click.argument("model", required=False)
read_settings_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="How to read FILE, as in data.encoding=utf-8."
)
settings_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override an option, as in train.epochs=5."
)


def make_data_option(help_text: str) -> Any:
    """Return a `--data` option that rejects repetition, where Click would keep only the last value."""

    def require_single_value(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.BadParameter("pass one file, or a glob in quotes.")
        return values[0] if values else None

    return click.option("--data", metavar="FILE", multiple=True, callback=require_single_value, help=help_text)


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the command line set."""
    return {name: value for name, value in options.items() if value is not None}


def read_input_lines() -> Iterator[list[str]]:
    """Yield the lines of standard input as they arrive: in batches from a file, and singly from a terminal.

    Blank lines are included, so that each line of output corresponds to a line of input.
    """
    decoder = codecs.getincrementaldecoder("utf-8-sig")()
    partial_line = ""
    try:
        while chunk := sys.stdin.buffer.read1(STDIN_CHUNK_BYTES):  # type: ignore[union-attr]
            *lines, partial_line = (partial_line + decoder.decode(chunk)).split("\n")
            yield [line.removesuffix("\r") for line in lines]
        partial_line += decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise RnnbuildError("Standard input is not in the UTF-8 encoding.") from None
    yield [partial_line] if partial_line else []
