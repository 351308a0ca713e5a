"""The exported C, under strict compilers and sanitisers, on emulated chips, and on text of every kind."""

import ctypes
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnbuild import RnnbuildError
from rnnbuild.compiler.backends.c.host import NATIVE_FLAGS, HostLibrary
from rnnbuild.compiler.backends.c.toolchain import measure_linked_size
from rnnbuild.compiler.budget import estimate_footprint
from rnnbuild.compiler.sensor_counts import convert_to_counts
from rnnbuild.export.formats.c import CFormat
from tests.support import synthetic_data
from tests.support.export_jobs import (
    get_catalog_context,
    get_expected_outputs,
    get_trained_outputs,
    make_export_context,
    write_export,
)
from tests.support.firmware import (
    BOARDS,
    SANITIZER_FLAGS,
    STRICT_FLAGS,
    generate_caller,
    links_float_arithmetic,
    require_programs,
    run_command,
    run_on_chip,
    run_on_host,
)
from tests.support.model_catalog import MODEL_CATALOG

SELF_TEST = "if (model_self_test(&w)) return 2;"


each_number_format = pytest.mark.parametrize("quantize", [False, True], ids=["float", "quantised"])
each_catalog_model = pytest.mark.parametrize("name", MODEL_CATALOG)


@each_number_format
@each_catalog_model
def test_c_export_matches_keras_on_all_compilers(name, quantize):
    context = get_catalog_context(name, quantize)
    source = write_export(CFormat(context)).source
    inputs = [sequence for sequence in context.sample.inputs if len(sequence)][:3]
    expected = get_expected_outputs(context, inputs)
    entry_point = "run_ids" if source.program.input.tokenizer else "run"
    main = generate_caller(inputs, [output.size for output in expected], entry_point, before=SELF_TEST)
    actual = run_on_host("c", main, "gcc", *SANITIZER_FLAGS, *NATIVE_FLAGS).view(np.float32)
    scale = max((target.scale for target in context.head.encoding.targets), default=1)
    assert np.isfinite(actual).all()  # `assert_allclose` treats two NaNs as equal.
    is_mismatch = ~(np.abs(actual - np.concatenate(expected, axis=None)) <= (0.01 if quantize else 1e-4) * scale)
    assert is_mismatch.mean() <= (0.1 if quantize and context.task.decoder else 0)

    other_builds = [
        run_on_host("c", main, "clang", "-std=c99", "-O2"),
        run_on_host("c", main, "g++", "-xc++", "-DMODEL_PLAIN_LOOPS"),
        *(run_on_chip("c", main, chip)[0] for chip in BOARDS),
    ]
    for words in other_builds:
        np.testing.assert_allclose(words.view(np.float32), actual, rtol=1e-6, atol=1e-5 * scale)


@each_number_format
@each_catalog_model
def test_c_export_has_no_mutable_globals_and_no_dependencies(name, quantize):
    require_programs("gcc")
    write_export(CFormat(get_catalog_context(name, quantize)))
    run_command("gcc", "-c", "-O2", "-fno-stack-protector", "c/model.c")
    symbols = re.findall(r" (\w) (\S+)", run_command("nm", "model.o"))
    assert {kind for kind, _ in symbols} <= set("TtRrU")  # Code and constants only.
    assert {symbol for kind, symbol in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}


@each_number_format
@each_catalog_model
def test_estimated_footprint_matches_the_linked_size(name, quantize):
    require_programs("arm-none-eabi-gcc")
    context = get_catalog_context(name, quantize)
    source = write_export(CFormat(context)).source
    estimate = estimate_footprint(context.network.config, context.spec.edge).parts
    linked = measure_linked_size(Path("c/model.c"), source.entry_points)
    estimate["ram"].pop("window for push", None)
    # The smallest models are nearly all code, whose estimate is a fit with an error of a few hundred bytes.
    assert sum(estimate["flash"].values()) == pytest.approx(linked.flash, rel=0.1, abs=600)
    assert sum(estimate["ram"].values()) == pytest.approx(linked.workspace + linked.stack, rel=0.1)


@pytest.mark.parametrize("name", [name for name, (data, *_) in MODEL_CATALOG.items() if data in ("series", "log")])
def test_counts_need_no_floating_point_and_are_bit_exact_on_cortex_m0(name):
    context = get_catalog_context(name, quantize=True)
    c_format, rows = write_export(CFormat(context)), next(iter(context.sample.inputs))
    counts = convert_to_counts(rows, context.head.encoding.features, c_format.verified_counts)
    size = get_trained_outputs(context, [rows])[0].size
    main = generate_caller([counts], [size], "run_counts", "int16_t")
    expected = run_on_host("c", main, "gcc", *SANITIZER_FLAGS, *NATIVE_FLAGS, *c_format.count_flags)
    assert len(expected) == size
    np.testing.assert_array_equal(run_on_chip("c", main, "cortex-m0", *c_format.count_flags)[0], expected)
    assert not links_float_arithmetic()


def test_count_macros_define_the_input_scale():
    context = get_catalog_context("rnn", quantize=True)
    write_export(CFormat(context))
    counts = np.array([[100, -50, 10], [0, 200, -20]], np.int16)
    scales = ["-DMODEL_COUNT_SIZE_0=0.01", "-DMODEL_COUNT_SIZE_1=0.01", "-DMODEL_COUNT_SIZE_2=2"]
    main = generate_caller([counts], [3], "run_counts", "int16_t", "show(MODEL_SCORE_ONE);")
    score_one, *logits = run_on_host("c", main, "gcc", *scales, "-DMODEL_COUNT_ZERO_2=101010").view(np.int32)
    exponentials = np.exp(np.array(logits) / score_one)
    (expected,) = get_trained_outputs(context, [(counts * [0.01, 0.01, 2] + [0, 0, 101_010]).astype(np.float32)])
    np.testing.assert_allclose(exponentials / exponentials.sum(), expected, atol=0.01)


def test_overriding_a_count_size_resets_its_zero():
    context = get_catalog_context("rnn", quantize=True)
    x, y, pressure = (feature.name for feature in context.head.encoding.features)
    edge = {"input_scale": {x: "1/100", y: 0.01, pressure: 1}, "input_offset": {pressure: 101_000}}
    write_export(CFormat(replace(context, spec=context.spec.override(edge=edge))))
    counts = np.array([[100, -50, 25_260], [0, 200, 25_240]], np.int16)
    main = generate_caller([counts], [3], "run_counts", "int16_t", SELF_TEST)
    sizes = ["-DMODEL_COUNT_SIZE_0=1./100", "-DMODEL_COUNT_SIZE_1=1./100", "-DMODEL_COUNT_SIZE_2=3+1"]
    expected = run_on_host("c", main, "gcc", *sizes[:2], "-DMODEL_COUNT_SIZE_2=4", "-DMODEL_COUNT_ZERO_2=0")
    assert len(expected) == 3 and run_on_host("c", main, "gcc", *sizes).tolist() == expected.tolist()


def test_reported_stack_bounds_the_measured_stack():
    source = write_export(CFormat(get_catalog_context("gru", quantize=True))).source
    main = """#include "model.h"
        static model_workspace w; static float row[3], out[3];
        int main(void) { model_reset(&w); for (int i = 0; i < 5; i++) model_step(&w, row, out); return 0; }"""
    _, used = run_on_chip("c", main, "cortex-m4")
    reported = measure_linked_size(Path("c/model.c"), source.entry_points).stack
    assert reported / 2 < used <= reported + 32  # The test adds two frames.


@each_number_format
def test_neon_build_uses_vector_registers(quantize):
    require_programs("arm-none-eabi-gcc")
    write_export(CFormat(get_catalog_context("lstm_peephole", quantize)))
    flags = "-mcpu=cortex-a7", "-mfpu=neon-vfpv4", "-mfloat-abi=hard", "-std=c99", "-O2", "-S", "-o", "-"
    assert re.search(r"\bq\d+,", run_command("arm-none-eabi-gcc", *STRICT_FLAGS, *flags, "c/model.c"))


@pytest.mark.parametrize(("window", "stride"), [(8, 3), (5, 5), (4, 7)])
def test_push_outputs_each_sliding_window(window, stride, tmp_path):
    data = synthetic_data.write_log(tmp_path) | {
        "target": "hot",
        "features": ["a", "b"],
        "window": window,
        "stride": stride,
    }
    context = make_export_context({"data": data, "model": {"units": 4, "bidirectional": True}})
    write_export(CFormat(context))
    library, stream = HostLibrary(Path("c/model.c")), context.sample.inputs.flatten()[:40]
    memory, out, outputs = library.allocate_workspace(extra_bytes=8 * window + 8), np.zeros(2, np.float32), {}
    for row_count, row in enumerate(stream, 1):
        if row_count == 9:
            with pytest.raises(RnnbuildError, match="status -1"):  # It is rejected, and changes no state.
                library.call_function("push", memory, np.array([np.nan, 0], np.float32), out)
        if library.call_function("push", memory, row, out) == 0:
            outputs[row_count] = out.copy()
    assert list(outputs) == list(range(window, 41, stride))
    expected = get_trained_outputs(context, [stream[end - window : end] for end in outputs])
    np.testing.assert_allclose(list(outputs.values()), expected, atol=1e-5)


def test_invalid_input_is_rejected():
    write_export(CFormat(get_catalog_context("lstm")))
    library, out = HostLibrary(Path("c/model.c")), np.zeros(3, np.float32)
    for status, entry_point, *arguments in [
        (-2, "run_text", b"a " * 65),
        (-2, "run_ids", np.ones(65, np.int32), 65),
        (-1, "run_ids", np.array([1, 9999], np.int32), 2),
        (-1, "run_ids", np.ones(1, np.int32), 0),
        *((-1, "run_text", text) for text in (b"\xff", b"a\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80")),
    ]:
        with pytest.raises(RnnbuildError, match=f"status {status}"):
            library.call_function(entry_point, library.allocate_workspace(), *arguments, out)


def test_labels_are_escaped():
    labels = ['*/ "quoted" ??/', "back\\slash\nnew line %s", "好 </script> \x7f1"]
    context = get_catalog_context.__wrapped__("rnn")
    context.head.encoding.labels[:] = labels
    write_export(CFormat(context))
    main = """#include "model.h"\nvoid show(uint32_t word);\nint main(void) { for (int n = 0; n < MODEL_LABELS; n++)
        for (const char *c = model_labels[n]; *c; c++) show((unsigned char)*c);\nreturn 0; }\n"""
    assert bytes(run_on_host("c", main, "gcc", "-std=c99").tolist()).decode() == "".join(labels)


SUBSTRINGS = st.sampled_from([
    *synthetic_data.FILLER, "Good", "ÄPFEL", "ДОМ", "ΝΕΡΟ", "νερος", "İ", "ǅ", "<unk>", "<UNK>", "<un", "😀",
    "ing", "of", " ", "  ", "\n", "\t", "\u00a0", "\u200b", "\x1c", "3", "3.5", "1,000.", "-", "'", "’", ".",
    "\U00050000", "\u00ad", "\u200d", "\ufe0f", "a\u0308pfel", "A\u0308", "\u0308", "xa\u0308l", "a\u0308\u0308",
    "o\u0308",
])  # fmt: skip


@cache
def load_tokenizer_library(name):
    c_format = CFormat(get_catalog_context(name))
    with TemporaryDirectory() as directory:
        Path(directory, "c").mkdir()
        c_format.write(Path(directory))
        return c_format.source.program.input.tokenizer, HostLibrary(Path(directory, "c/model.c"))


@pytest.mark.parametrize("name", ["gru_before", "gru_none", "lstm", "crf_tagger", "words", "characters"])
@given(
    st.lists(st.lists(SUBSTRINGS | st.characters(min_codepoint=1, codec="utf-8"), max_size=14).map("".join), min_size=8)
)
def test_c_tokenizer_matches_python(name, texts):
    tokenizer, library = load_tokenizer_library(name)
    ids = np.zeros(200, np.int32)
    for text in texts:
        may_be_empty = name in ("crf_tagger", "words", "characters")
        expected = tokenizer.encode(text) or ([] if may_be_empty else tokenizer.empty_text_ids)
        assert ids[: library.call_function("tokenize", text.encode(), ids, len(ids))].tolist() == expected


def test_token_function_returns_the_vocabulary():
    tokenizer, library = load_tokenizer_library("words")
    get_token, size = library.get_function("token"), ctypes.c_int()
    get_token.restype = ctypes.c_void_p
    for index, expected in enumerate(tokenizer.vocabulary):
        assert ctypes.string_at(get_token(index, ctypes.byref(size)), size.value).decode() == expected
