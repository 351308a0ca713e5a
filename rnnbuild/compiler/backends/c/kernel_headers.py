"""Concatenates the headers in `include/` that generated code needs.

Headers include each other by file name, which is looked up along a search path, as with the compiler's `-I`.
"""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

COMMON_PATH = (".",)
FLOAT_PATH = ("float", ".")
FIXED_POINT_PATH = ("fixed", ".")

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_KERNEL_NAME = re.compile(r"^\w*KERNEL [\w *]+?(\w+)\(", re.MULTILINE)
_CALLED_NAME = re.compile(r"\b(\w+)\(")


class Header(NamedTuple):
    text: str  # Without `#pragma once` and the includes of other headers.
    includes: list[str]
    kernel_names: set[str]


def concatenate_headers(code: str, search_path: tuple[str, ...]) -> str:
    """Return the text of the headers that `code` needs, each after those that it includes."""
    headers = load_headers(search_path)
    return "\n".join(headers[name].text for name in select_headers(code, search_path))


def select_headers(code: str, search_path: tuple[str, ...]) -> list[str]:
    """Return the names of the headers whose kernels `code` calls, and of those that they include, in include order."""
    headers = load_headers(search_path)
    called_names = set(_CALLED_NAME.findall(code))
    selected: list[str] = []

    def add_header(name: str) -> None:
        if name not in selected:
            for included_name in headers[name].includes:
                add_header(included_name)
            selected.append(name)

    add_header("platform.h")
    for name, header in headers.items():
        if header.kernel_names & called_names:
            add_header(name)
    return selected


@cache
def load_headers(search_path: tuple[str, ...]) -> dict[str, Header]:
    """Return the headers by file name. Of two with one name, that in the earlier directory is used."""
    headers = {}
    for directory in reversed(search_path):
        for file in (files(__package__) / "include" / directory).iterdir():
            if file.name.endswith(".h"):
                text = file.read_text("ascii").replace("#pragma once\n", "")
                headers[file.name] = Header(
                    _INCLUDE.sub("", text), _INCLUDE.findall(text), {*_KERNEL_NAME.findall(text)}
                )
    return dict(sorted(headers.items()))
