"""Input past a stated limit is rejected before memory is allocated for it."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import rnnbuild
from rnnbuild.data.readers import file_io
from tests.support import synthetic_data

MEMORY_CAPPED_MAIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
sys.modules["tensorflow"] = None
from rnnbuild.cli import main
main()
"""
ALIAS_EXPANSION_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(14)
)


def write_series_spec(row_count=20, data=None, **sections):
    synthetic_data.write_file("d.csv", "x,y\n" + "0.5,a\n" * (row_count // 2) + "1.5,b\n" * (row_count // 2))
    return json.dumps({"data": {"train": "d.csv", "target": "y", "validation": 0} | (data or {})} | sections)


def write_long_text_spec():
    synthetic_data.write_file("d.txt", "a good\nb " + "bad " * 1_000_001)
    return "data: {train: d.txt, validation: 0}"


def write_large_table_spec():
    synthetic_data.write_file("d.csv.gz", gzip.compress(b"x,y\n") + gzip.compress(b"1,a\n2,b\n" * 1_000_000) * 25)
    return "data: {train: d.csv.gz, target: y, window: 8}"


def write_huge_file_spec():
    with Path("d.txt").open("wb") as file:
        file.truncate(file_io.MAX_BYTES + 1)  # A sparse file, which uses no disk space.
    return "data: {train: d.txt}"


@pytest.mark.parametrize(
    ("build_spec_text", "message"),
    [
        (lambda: "# padding\n" * 200_000, "over 1 MiB"),
        (lambda: ALIAS_EXPANSION_YAML, "over 100,000 values"),
        (lambda: "data: &a [*a]", "16 levels of nesting"),
        (lambda: "data: " + "[" * 500_000, "16 levels of nesting"),
        (lambda: "".join(f"k{n}: 1\n" for n in range(20_000)), "k0 is not an option"),
        (lambda: write_series_spec(model={"units": 10**9}), "from 1 to 16384"),
        (lambda: write_series_spec(model={"depth": 10**6}), "from 1 to 64"),
        (lambda: write_series_spec(data={"window": 10**9}), "from 1 to 1000000"),
        (lambda: write_series_spec(data={"window": 2}, model={"units": 16384, "depth": 8}), "the limit is 500,000,000"),
        (lambda: write_series_spec(1_000_002), "the limit is 1,000,000"),
        (write_long_text_spec, "`data.max_length` truncates a text"),
        (
            lambda: write_series_spec(400_000, {"window": 100_000, "stride": 999}, model={"units": 999, "patch": 1}),
            "GiB of memory",
        ),
        (write_large_table_spec, "which has 191 MiB and about 50,000,"),
        (write_huge_file_spec, "over 4 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_oversized_input_is_rejected_under_a_memory_cap_and_without_tensorflow(build_spec_text, message):
    command = [
        sys.executable,
        "-c",
        MEMORY_CAPPED_MAIN,
        "fit",
        synthetic_data.write_file("spec.yaml", build_spec_text()),
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1 and message in process.stderr and "Traceback" not in process.stderr


def test_size_limit_applies_to_decompressed_bytes(monkeypatch):
    monkeypatch.setattr(file_io, "MAX_BYTES", 1000)
    assert len(file_io.read_bytes(Path(synthetic_data.write_file("d.gz", gzip.compress(bytes(1000)))))) == 1000
    with pytest.raises(rnnbuild.RnnbuildError, match="the limit for a file"):
        file_io.read_bytes(Path(synthetic_data.write_file("d.gz", gzip.compress(bytes(1001)))))


def test_a_dict_has_the_limits_of_a_file():
    cyclic = {}
    cyclic["data"] = cyclic
    with pytest.raises(rnnbuild.RnnbuildError, match="levels of nesting"):
        rnnbuild.build(cyclic)
