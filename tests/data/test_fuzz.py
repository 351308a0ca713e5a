"""Seeded fuzzing of every parser. Each must return data or raise RnnbuildError."""

import os
import random
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import yaml

from rnnbuild import RnnbuildError
from rnnbuild.data.autodetect.spec_template import generate_spec
from tests.support.sample_files import SAMPLES, read_as_trained, save_sample_files
from tests.support.synthetic_data import write_file

ROUNDS = int(os.environ.get("RNNBUILD_FUZZ_ROUNDS", "25"))
MIN_ACCEPTED_FRACTION = 0.1
FRAGMENTS = [
    *',;\t \n\r"\':#@{}[]&*!|-.^$%\\\0\x1c\u2028\ufeff好09', "\n\n", "nan", "1e999", "-1e38", "9" * 30, "null", "@data",
    "\\ud800", "<unk>", "__label__", "B-", "31/02/2024", "25:61", "x^", "²", "٣",
]  # fmt: skip


def corrupt_lines(lines, rng):
    lines = list(lines)
    for _ in range(rng.choice([1, 1, 2, 5])):
        row, fragment = rng.choice([0, rng.randrange(len(lines))]), rng.choice(FRAGMENTS)
        line = lines[row]
        start = rng.randint(0, len(line))
        stop = start + rng.choice([0, 0, 1, 3, 99])
        match rng.randrange(8):
            case 0:
                lines.insert(rng.randrange(len(lines)), line)
            case 1:
                lines = lines[: row + 1] if rng.random() < 0.5 else lines[row:]
            case 2:
                lines = [other_line.replace(line[start : start + 1] or ",", fragment) for other_line in lines]
            case 3:
                lines[row] = line[:start] + line[stop:]
            case _:
                lines[row] = line[:start] + fragment + line[stop:]
    return "\n".join(lines)


def try_load_spec(spec):
    """Return what is read, or None if it is rejected with a message."""
    try:
        return read_as_trained(spec)
    except RnnbuildError:
        return None


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_data_files_raise_only_user_errors(name):
    """Each round also applies a harmless mutation, so that a reader cannot pass by rejecting whatever is unusual."""
    sample, accepted_count = SAMPLES[name], 0
    expected = read_as_trained(save_sample_files(sample))
    for seed in range(ROUNDS):
        rng = random.Random(f"{name} {seed}")
        assert read_as_trained(save_sample_files(sample, save=partial(join_with_random_line_ends, rng))) == expected
        spec = save_sample_files(sample, validation=rng.choice([0, 0.2]))
        file, lines = rng.choice(list(sample.files.items()))
        print(seed, file, repr(Path(write_file(f"clean/{file}", corrupt_lines(lines, rng))).read_bytes()[:300]))
        accepted_count += try_load_spec(spec) is not None
        with suppress(RnnbuildError):
            assert yaml.safe_load(generate_spec(spec["data"]["train"], Path.cwd(), None, None, {}))["data"]
    assert accepted_count >= MIN_ACCEPTED_FRACTION * ROUNDS


def join_with_random_line_ends(rng, lines):
    return rng.choice(["", "\ufeff"]) + "".join(line + rng.choice(["\n", "\r\n"]) for line in lines)


def test_corrupt_specs_raise_only_user_errors():
    spec = save_sample_files(SAMPLES["log"], labels={"差": "x"}, test={"rows": [1, 6]}) | {"edge": {"flash": "64 KiB"}}
    spec["model"] |= {"cell": "lstm", "gates": {"rank": 2}, "units": [4, 3]}
    lines = yaml.safe_dump(spec | {"tune": {"model.dropout": {"min": 0, "max": 0.5}}}, allow_unicode=True).splitlines()
    expected, accepted_count = read_as_trained(write_file("spec.yaml", "\n".join(lines))), 0
    for seed in range(10 * ROUNDS):
        rng = random.Random(seed)
        print(seed, repr(text := corrupt_lines(lines, rng)))
        accepted_count += try_load_spec(write_file("spec.yaml", text)) is not None
        if seed % 10 == 0:
            commented = [line + rng.choice(["", "  # a: [b"]) for line in lines]
            assert read_as_trained(write_file("spec.yaml", join_with_random_line_ends(rng, commented))) == expected
    assert MIN_ACCEPTED_FRACTION * ROUNDS <= accepted_count < 10 * ROUNDS
