"""The stored preprocessing state: it round-trips, and an unknown key is an error and not a silent default."""

import subprocess
import sys

import pytest
from pydantic import TypeAdapter, ValidationError

from rnnbuild.data.conventions import Conventions, Sampling
from rnnbuild.data.encoding import Column, Encoding

ADAPTER = TypeAdapter(Encoding)
ENCODING = Encoding(
    features=[Column("level", mean=2.0, scale=3.0)],
    targets=[Column("level", non_negative=True)],
    conventions=Conventions(decimal=",", sampling=Sampling(interval_range=(1.0, 2.0), regular=True)),
)


def test_encoding_round_trips():
    assert ADAPTER.validate_python(ADAPTER.dump_python(ENCODING, mode="json")) == ENCODING


@pytest.mark.parametrize(
    "key_path",
    [
        ("yes_or_no",),
        ("features", 0, "scale"),
        ("targets", 0, "non_negative"),
        ("conventions", "decimal"),
        ("conventions", "sampling", "regular"),
    ],
)
def test_renamed_key_is_rejected(key_path):
    *parent_path, key = key_path
    stored = parent = ADAPTER.dump_python(ENCODING, mode="json")
    for parent_key in parent_path:
        parent = parent[parent_key]
    parent["renamed"] = parent.pop(key)
    with pytest.raises(ValidationError) as error:
        ADAPTER.validate_python(stored)
    assert [details["loc"] for details in error.value.errors()] == [(*parent_path, "renamed")]


@pytest.mark.parametrize("stored", [{"renamed": 1}, {"sampling": {"renamed": 1}}])
def test_runner_rejects_unknown_convention(stored):
    with pytest.raises(ValueError, match="'renamed'"):
        Conventions.from_dict(stored)


def test_modules_that_back_ends_use_import_neither_spec_nor_polars():
    modules = ", ".join(f"rnnbuild.data.{name}" for name in ("coverage", "encoding", "examples", "sample"))
    script = f"import sys; sys.modules['polars'] = sys.modules['rnnbuild.spec'] = None; import {modules}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
