"""The value of a sensor count, and the RAM that firmware needs for its window."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rnnbuild import RnnbuildError
from rnnbuild.compiler.backends.c.interface import Count
from rnnbuild.compiler.budget import estimate_footprint, require_within_budget
from rnnbuild.compiler.sensor_counts import get_stated_counts
from rnnbuild.data.encoding import Column
from rnnbuild.export.formats.c import CFormat
from rnnbuild.spec import load_spec
from rnnbuild.spec.edge import Edge
from rnnbuild.training.setup import prepare_training
from tests.support import synthetic_data
from tests.support.export_jobs import get_trained_outputs, make_export_context, write_export
from tests.support.firmware import STRICT_FLAGS, generate_caller, run_command, run_on_host

FEATURES = [Column("Accel X"), Column("mode", categories=["a", "b"]), Column("y")]
SIZE_FLAGS = ["-DMODEL_COUNT_SIZE_0=1./16384", "-DMODEL_COUNT_SIZE_1=4"]
COUNTS = np.array([[8000, 25_200], [-3000, 25_300], [100, 25_250]], np.int16)
COUNTS_MAIN = generate_caller([COUNTS], [2], "run_counts", "int16_t", "show(MODEL_SCORE_ONE);")


def make_spec(window=8, **edge):
    data = synthetic_data.write_log(Path(), rows=12 * window) | {
        "target": "hot",
        "features": ["a", "b"],
        "window": window,
    }
    return {"data": data, "model": {"units": 4, "patch": 4}, "edge": edge}


def write_c_export(**edge):
    return write_export(CFormat(make_export_context(make_spec(**edge), quantize=True))).context


def assert_probabilities(words, context):
    score_one, *logits = words.view(np.int32)
    exponentials = np.exp(np.array(logits) / score_one)
    (expected,) = get_trained_outputs(context, [(COUNTS * [1 / 16384, 4]).astype(np.float32)])
    np.testing.assert_allclose(exponentials / exponentials.sum(), expected, atol=0.003, equal_nan=False)


@pytest.mark.parametrize(
    ("edge", "expected"),
    [
        ({}, None),
        ({"input_scale": "1/16384"}, [(0, 2**-14), (0, 1), (0, 2**-14)]),
        ({"input_scale": {"accel_x": -2, "y": "1 / 4"}, "input_offset": {"y": 7}}, [(0, -2), (0, 1), (7, 0.25)]),
    ],
)
def test_counts_are_read_from_edge_options(edge, expected):
    assert get_stated_counts(FEATURES, Edge.parse_arguments(edge)) == (expected and [Count(*pair) for pair in expected])


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ({"input_scale": 0}, "input_scale must not be 0"),
        ({"input_scale": {"y": "0/3"}}, "input_scale must not be 0"),
        ({"input_scale": "1/0"}, "input_scale: "),
        ({"input_offset": 1}, "input_offset has no effect"),
        ({"input_scale": {"y": 1}}, "`edge.input_scale` has no value for 'Accel X'"),
        ({"input_scale": 1, "input_offset": {"z": 1}}, "`edge.input_offset` names 'z'"),
        ({"input_scale": {"mode": 1}}, "`edge.input_scale` names 'mode'"),
    ],
)
def test_invalid_counts_are_rejected(edge, message):
    with pytest.raises(RnnbuildError, match=message):
        get_stated_counts(FEATURES, Edge.parse_arguments(edge))


def test_a_specified_scale_needs_no_flags_and_must_represent_the_data():
    context = write_c_export(input_scale={"a": "1/16384", "b": 4})
    assert_probabilities(run_on_host("c", COUNTS_MAIN), context)
    for scale in ({"a": 16384, "b": 4}, {"a": "1/16384", "b": 1}):
        with pytest.raises(RnnbuildError, match=r"cannot represent with `edge\.input_scale`"):
            write_export(CFormat(replace(context, spec=context.spec.override(edge={"input_scale": scale}))))


def test_counts_without_a_scale_do_not_build():
    context = write_c_export()
    for flags in ([], SIZE_FLAGS[:1]):
        with pytest.raises(AssertionError, match="model_run_counts_requires_edge_input_scale_or_MODEL_COUNT_SIZE"):
            run_on_host("c", COUNTS_MAIN, "gcc", *flags)
    assert len(run_on_host("c", generate_caller([COUNTS.astype(np.float32)], [2]))) == 2

    assert_probabilities(words := run_on_host("c", COUNTS_MAIN, "gcc", *SIZE_FLAGS), context)
    run_command("gcc", *STRICT_FLAGS, *SIZE_FLAGS, "-c", "c/model.c")  # The callers need no flags.
    run_command("gcc", *STRICT_FLAGS, "-Ic", "main.c", "hosted.c", "model.o", "-o", "separate")
    assert [int(word, 16) for word in run_command("./separate").split()] == words.tolist()


@pytest.mark.parametrize("compiler", [["gcc"], ["clang"], ["g++", "-xc++", "-DMODEL_PLAIN_LOOPS"]])
def test_a_scale_of_zero_does_not_compile(compiler):
    write_c_export()
    assert len(run_on_host("c", COUNTS_MAIN, *compiler, *SIZE_FLAGS)) == 3
    with pytest.raises(AssertionError, match="MODEL_COUNT_SIZE_0_must_not_be_zero"):
        run_command(*compiler, "-w", "-DMODEL_COUNT_SIZE_0=1/16384", SIZE_FLAGS[1], "-c", "c/model.c")


@pytest.mark.parametrize(("quantize", "window_type"), [(True, "model_window_counts"), (False, "model_window")])
@pytest.mark.parametrize("stream_states", [2, "window"])
def test_ram_includes_the_window(stream_states, quantize, window_type):
    c_format = write_export(CFormat(make_export_context(make_spec(256, stream_states=stream_states), quantize)))
    main = f'#include "model.h"\nvoid show(uint32_t word);\nint main(void) {{ show(sizeof({window_type})); }}\n'
    (size,) = run_on_host("c", main)
    for footprint in (
        c_format.measure_footprint(Path()),
        estimate_footprint(c_format.network.config, c_format.context.spec.edge),
    ):
        ram = footprint.parts["ram"]
        assert sum(ram.values()) - ram["stack"] == pytest.approx(size, abs=8)


def test_a_budget_smaller_than_the_window_is_rejected_unless_push_is_omitted():
    edge = {"ram": "1 KiB", "quantize": True}
    setup = prepare_training(load_spec(make_spec(256, **edge)))
    with pytest.raises(RnnbuildError, match=r"window for push 1,028 B.*`edge.stream_functions: \[step\]`"):
        require_within_budget(setup.spec, setup.config)
    require_within_budget(setup.spec.override(edge={"stream_functions": ["step"]}), setup.config)

    for functions in (["step"], ["push"], []):
        write_c_export(stream_functions=functions, input_scale={"a": 1e-4, "b": 4})
        run_command("gcc", *STRICT_FLAGS, "-c", "c/model.c")
        symbols = run_command("nm", "model.o")
        assert [name for name in ("step", "push") if f"T model_{name}_counts" in symbols] == functions


def test_firmware_must_acknowledge_a_column_offset_and_counts_include_it():
    values = 2e7 + np.sin(np.arange(200) / 3) / 2
    synthetic_data.write_file("d.csv", "x,label\n" + "".join(f"{x:.4f},{'ab'[int(x > 2e7)]}\n" for x in values))
    edge = {"input_scale": "1/8192", "input_offset": 2e7 - 1}
    context = make_export_context(
        {"data": {"train": "d.csv", "target": "label", "window": 4}, "edge": edge}, quantize=True
    )
    write_export(CFormat(context))
    (offset,) = (feature.offset for feature in context.head.encoding.features)
    counts = np.rint((values[:4, None] - (2e7 - 1)) * 8192).astype(np.int16)
    before = f"const double offsets[] = MODEL_FEATURE_OFFSETS; show(offsets[0] == {offset!r}); show(MODEL_SCORE_ONE);"
    main = generate_caller([counts], [2], "run_counts", "int16_t", before)
    with pytest.raises(AssertionError, match=r"Column x has the offset .* define MODEL_APPLIES_OFFSETS"):
        run_on_host("c", main)
    has_offset, score_one, *logits = run_on_host("c", main, "gcc", "-DMODEL_APPLIES_OFFSETS").view(np.int32)
    (expected,) = get_trained_outputs(context, [(values[:4, None] - offset).astype(np.float32)])
    assert has_offset and offset == pytest.approx(2e7)
    assert (logits[1] - logits[0]) / score_one == pytest.approx(np.log(expected[1] / expected[0]), abs=0.02)
