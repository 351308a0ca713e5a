"""A minimal project on disk: a sensor log, and a spec with relative paths."""

from pathlib import Path

import yaml

from tests.support.synthetic_data import write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOG = "recording,x,label\n" + "".join(f"{row // 5},{row * 7 % 11},{'ab'[row // 5 % 2]}\n" for row in range(200))
RECORDING_COUNT = 40
CUSTOM_CELL = """from rnnbuild.graph import tanh


def simple(cell, x):
    h = cell.state("h")
    return cell.update(h, tanh(cell.affine("new", x, h)))
"""


def write_project(directory=".", **sections):
    """Return the path of the spec. Each of `sections` is merged into the section of that name."""
    content = {
        "data": {"train": "log.csv", "group": "recording", "target": "label"},
        "model": {"units": 4},
        "train": {"epochs": 1},
    }
    content |= {name: content.get(name, {}) | options for name, options in sections.items()}
    for name, text in (("log.csv", LOG), ("cell.py", CUSTOM_CELL)):
        write_file(Path(directory, name), text)
    return Path(write_file(Path(directory, "spec.yaml"), yaml.safe_dump(content)))
