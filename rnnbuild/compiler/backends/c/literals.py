"""Formats values as C literals. Text from the user reaches C only through `format_string`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rnnbuild.utils.arrays import Array

BYTES_PER_LINE = 24  # Of an array's initialiser.
MIN_VALUES_PER_LINE = 6
UNSAFE_BYTE = re.compile(rb"[^\w .,:;+=<>()%#@!&|-]")


@dataclass
class Table:
    """A constant array. `str` returns its definition."""

    name: str
    values: Array
    padding: str = ""  # An expression for the number of additional elements that a vector load may access.

    @property
    def initializer(self) -> str:
        values = self.values.ravel()
        literals = map(format_float, values) if values.dtype.kind == "f" else map(str, values.tolist())
        values_per_line = max(BYTES_PER_LINE // values.itemsize, MIN_VALUES_PER_LINE)
        return ",\n".join("    " + ", ".join(line) for line in batched(literals, values_per_line, strict=False))

    @property
    def type_macro(self) -> str:
        """The definition that tells a kernel the element type, for a table from `to_smallest_unsigned`."""
        return f"#define {self.name.upper()}_TYPE {get_c_type(self.values.dtype)}"

    def __str__(self) -> str:
        size = f"{self.values.size} + {self.padding}" if self.padding else self.values.size
        return f"static const {get_c_type(self.values.dtype)} {self.name}[{size}] = {{\n{self.initializer}\n}};"


def get_c_type(dtype: DTypeLike) -> str:
    return "float" if np.dtype(dtype).kind == "f" else f"{np.dtype(dtype).name}_t"


def to_smallest_unsigned(integers: ArrayLike) -> Array:
    array = np.asarray(integers)
    return array.astype(np.min_scalar_type(array.max()))


def format_float(value: Any) -> str:
    return f"{np.float32(value)!s}f"


def format_initializer(fields: Iterable[object]) -> str:
    """Return the initialiser of an array or a struct, on one line."""
    return "{ " + ", ".join(map(str, fields)) + " }"


def format_struct(type_name: str, name: str, fields: dict[str, object]) -> str:
    """Return the definition of a constant struct. `fields` are in declaration order: C++17 has no designators."""
    lines = "".join(f"    /* {field} */ {value},\n" for field, value in fields.items())
    return f"static const {type_name} {name} = {{\n{lines}}};"


def format_string(text: str) -> str:
    """Return a string literal. All other bytes are escaped, so no `text` can end the literal, a comment or a line."""
    escaped = UNSAFE_BYTE.sub(lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def format_block(opening: str, body: Iterable[str]) -> list[str]:
    """Return the lines of a compound statement, such as a loop."""
    return [f"{opening} {{", *(f"    {line}" for line in body), "}"]
