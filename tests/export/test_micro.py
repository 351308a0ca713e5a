"""The TFLite Micro export: its wrapper is compiled, and calls the real interpreter with the reported arena."""

import re
import signal
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from rnnbuild.export.formats.micro import ARENA_MARGIN, MicroFormat
from rnnbuild.export.formats.tflite import TfliteFormat
from tests.support import synthetic_data
from tests.support.assertions import list_operators
from tests.support.export_jobs import get_catalog_context, get_expected_outputs, make_export_context, write_export
from tests.support.firmware import generate_caller, require_programs
from tests.support.model_catalog import MODEL_CATALOG
from tests.support.skipping import require_module

require_module("tflite_micro")

ALLOCATE = "from tflite_micro import runtime; runtime.Interpreter.from_file('micro/model.tflite', arena_size={})"


def allocate_in_subprocess(arena_bytes):
    """The interpreter may abort, so it cannot run in this process."""
    command = [sys.executable, "-c", ALLOCATE.format(arena_bytes)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize(("name", "quantize"), list(zip(MODEL_CATALOG, cycle([False, True]))))
def test_wrapper_matches_keras(name, quantize):
    from tests.support.micro_headers import run_wrapper

    require_programs("g++")
    context = get_catalog_context(name, quantize)
    write_export(MicroFormat(context))
    examples = context.sample[np.flatnonzero(context.sample.inputs.lengths)[:2]]
    inputs, tokenizer = list(examples.inputs), context.head.encoding.tokenizer
    expected, entry_point = get_expected_outputs(context, inputs), "run_ids" if tokenizer else "run"
    if tokenizer and tokenizer.kind != "wordpiece":
        inputs, entry_point = [text if isinstance(text, str) else " ".join(text) for text in examples.texts], "run_text"
    main = generate_caller(
        inputs, [output.size for output in expected], entry_point, before="if (model_self_test(&w)) return 2;"
    )
    scale = max((target.scale for target in context.head.encoding.targets), default=1)
    actual, expected = run_wrapper(main).view(np.float32), np.concatenate(expected, axis=None)
    assert actual.shape == expected.shape and np.isfinite(actual).all()
    if quantize and context.task.decoder:  # Rounding can decide a near tie either way.
        assert np.mean(actual == expected) >= 0.9
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=(0.02 if quantize else 1e-4) * scale)
    registered_ops = re.findall(r"resolver\.Add(\w+)\(", Path("micro/model.cc").read_text())
    assert sorted(name.upper() for name in registered_ops) == sorted(
        op.replace("_", "") for op in list_operators("micro/model.tflite")
    )


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_micro_matches_litert_in_the_minimum_arena(cell, quantize, tmp_path):
    context = make_export_context(
        {"data": synthetic_data.write_series(tmp_path), "model": {"cell": cell, "units": 16}}, quantize
    )
    micro, litert = write_export(MicroFormat(context)), write_export(TfliteFormat(context))
    micro_runtime, litert_runtime = micro.load(Path()), litert.load(Path())
    for example in (context.sample[np.array([index])] for index in range(6)):
        expected = litert_runtime.run_one(example)["probabilities"]
        actual = micro_runtime.run_one(example)["probabilities"]
        np.testing.assert_allclose(actual, expected, atol=2e-3 if quantize else 1e-5, equal_nan=False)
    assert f"MODEL_ARENA_BYTES {micro.arena_bytes}\n" in Path("micro/model.h").read_text()
    sufficient, too_small = (allocate_in_subprocess(micro.arena_bytes - ARENA_MARGIN - deficit) for deficit in (0, 16))
    assert sufficient.returncode == 0, sufficient.stderr
    assert too_small.returncode in (1, -signal.SIGABRT)
    assert re.search(r"Failed to (allocate|resize)|Too many buffers", too_small.stderr), too_small.stderr
