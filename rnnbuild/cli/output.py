"""Prints tables and JSON Lines."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MEMORY_TITLES = {"flash": "flash", "ram": "RAM"}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(_format_value(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_named_rows(title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Print a table with a row for each key of `rows`, and a column for each key of its values."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print_table([title, *columns], ([name, *(row.get(column, "") for column in columns)] for name, row in rows.items()))


def print_json_lines(records: Iterable[dict[str, Any]]) -> None:
    sys.stdout.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    sys.stdout.flush()


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.1e}"
    if isinstance(value, int):
        return f"{value:,}"
    return value if value.isprintable() else repr(value)
