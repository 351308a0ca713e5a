"""The headers in `backends/c/include`, compiled without any generated code and compared with NumPy."""

import ctypes
import itertools
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from rnnbuild.compiler.backends.c import expressions, tokenizer
from rnnbuild.compiler.backends.c.footprint import TANH_TABLE_BYTES
from rnnbuild.compiler.backends.c.host import NATIVE_FLAGS
from rnnbuild.compiler.backends.c.kernel_headers import (
    COMMON_PATH,
    FIXED_POINT_PATH,
    FLOAT_PATH,
    concatenate_headers,
    load_headers,
    select_headers,
)
from rnnbuild.compiler.backends.c.preprocessing import INPUT_SCALING_BYTES
from rnnbuild.compiler.backends.c.weights import MAX_LANES, get_panel_width, pack_panels
from rnnbuild.compiler.fixed_point import quantize_matrix
from rnnbuild.compiler.stream_plan import StreamPlan
from rnnbuild.data.text import tokenizer as text_rules
from tests.support.firmware import STRICT_FLAGS, require_programs, run_command

INCLUDE_DIRECTORY = Path(str(files("rnnbuild.compiler.backends.c") / "include"))
SEARCH_PATHS = {"float": FLOAT_PATH, "fixed": FIXED_POINT_PATH}
SCALAR_TYPES = {"float": np.float32, "fixed": np.int16}
ACCUMULATOR_TYPES = {"float": np.float32, "fixed": np.int32}
BUILDS = {"scalar": ("-DPLAIN_LOOPS",), "baseline": (), "native": NATIVE_FLAGS}
# Expressions of the vectors `a` and `b`. In the soft-float ones, both have 8 fractional bits.
SOFT_A, SOFT_B = "to_soft_float(a, to_vector(8))", "to_soft_float(b, to_vector(8))"
ELEMENTWISE_EXPRESSIONS = {
    "float": {
        "tanh": "apply_tanh(a)",
        "sigmoid": "apply_sigmoid(a)",
        "relu": "apply_relu(a)",
        "exp": "apply_exp(a)",
        "sqrt": "apply_sqrt(a)",
    },
    "fixed": {
        "tanh": "apply_tanh(a)",
        "sigmoid": "apply_sigmoid(a)",
        "exp": "apply_exp(a, b)",
        "rescale_right": "rescale_int16(a, 3)",
        "rescale_left": "rescale_int16(a, -2)",
        "soft_add": f"add_soft_float({SOFT_A}, {SOFT_B})",
        "soft_subtract": f"subtract_soft_float({SOFT_A}, {SOFT_B})",
        "soft_multiply": f"multiply_soft_float({SOFT_A}, {SOFT_B})",
        "soft_divide": f"divide_soft_float({SOFT_A}, {SOFT_B})",
        "soft_sqrt": f"apply_soft_float_sqrt({SOFT_A})",
        "soft_exp": "apply_soft_float_exp(a)",
        "soft_to_fixed": f"to_fixed_point({SOFT_A}, 6)",
    },
}
ELEMENTWISE_LOOP = """
void map_%s(accumulator_t *out, const accumulator_t *left, const accumulator_t *right, int count) {
    for (int i = 0; i < count; i += LANES) {
        vector_t a, b;
        memcpy(&a, left + i, sizeof a);
        memcpy(&b, right + i, sizeof b);
        a = %s;
        memcpy(out + i, &a, sizeof a);
    }
}
"""
INPUT_SCALING = np.dtype([("feature", "i2"), ("category", "i2"), ("mean", "f4"), ("factor", "f4")])
OUTPUT_SCALING = np.dtype([("sizes", "i4", 3), ("arrays", np.uintp, 4)], align=True)
FROM_MEAN, FROM_LAST_ROW, FROM_WINDOW = -1, -2, -3
COUNT_ONE = 2**24
RowSelector = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)

each_format = pytest.mark.parametrize("number_format", SEARCH_PATHS)
each_build = pytest.mark.parametrize("build", BUILDS)


def get_include_flags(number_format):
    return [f"-iquote{INCLUDE_DIRECTORY / directory}" for directory in SEARCH_PATHS[number_format]]


class KernelLibrary:
    """All headers of one number format, with each kernel callable by its name."""

    def __init__(self, number_format, build):
        require_programs("gcc")
        self.number_format = number_format
        headers = load_headers(SEARCH_PATHS[number_format])
        lines = [f'#include "{name}"' for name in headers]
        for name in {name for header in headers.values() for name in header.kernel_names} - {"multiply_pairs"}:
            lines.append(f"void (*const address_of_{name})(void) = (void (*)(void)){name};")
        lines += (ELEMENTWISE_LOOP % item for item in ELEMENTWISE_EXPRESSIONS[number_format].items())
        with TemporaryDirectory() as directory:
            source, library = Path(directory, "kernels.c"), Path(directory, "kernels.so")
            source.write_text("\n".join(lines))
            flags = (
                *STRICT_FLAGS,
                *BUILDS[build],
                *get_include_flags(number_format),
                "-std=c99",
                "-O1",
                "-shared",
                "-fPIC",
            )
            run_command("gcc", *flags, source, "-o", library)
            self._library = ctypes.CDLL(str(library))

    def call_kernel(self, name, *arguments, result_type=ctypes.c_int):
        address = ctypes.c_void_p.in_dll(self._library, f"address_of_{name}").value
        function = ctypes.CDLL(None)._FuncPtr(address)
        function.restype = result_type
        return function(*map(to_c_argument, arguments))

    def map_elements(self, name, left, right=0):
        """Return the elementwise expression `name` of `left` and `right`."""
        dtype = ACCUMULATOR_TYPES[self.number_format]
        out, left, right = (pad_array(np.broadcast_to(x, len(left)).astype(dtype)) for x in (0, left, right))
        count = len(out) - 2 * MAX_LANES
        getattr(self._library, f"map_{name}")(*map(to_c_argument, (out, left, right, count)))
        return out[:count]


@cache
def load_kernels(number_format, build="scalar"):
    return KernelLibrary(number_format, build)


def to_c_argument(value):
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_float(value) if isinstance(value, float) else value


def pad_array(values):
    """Return a flat copy with room for the vector accesses past its end."""
    return np.pad(values.ravel(), (0, 2 * MAX_LANES))


def decode_soft_floats(words):
    return np.ldexp((words >> 16).astype(np.float64), (words & 0x7FFF) - 1024)


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max())
    return exponentials / exponentials.sum()


@each_format
@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("clang", "-std=c99"), ("g++", "-xc++", "-std=c++17")])
def test_each_header_compiles_alone(compiler, number_format):
    require_programs(compiler[0])
    sources = []
    for name in load_headers(SEARCH_PATHS[number_format]):
        sources.append(Path(f"{name}.c"))
        sources[-1].write_text(f'#include "{name}"\ntypedef int non_empty_translation_unit;\n')
    flags = *STRICT_FLAGS, "-Wshadow", "-Wcast-qual", "-fsyntax-only", *get_include_flags(number_format)
    assert run_command(*compiler, *flags, *sources) == ""


def test_only_called_kernels_are_concatenated():
    assert select_headers("return 0;", COMMON_PATH) == ["platform.h"]
    selected = select_headers("x = apply_tanh(y); /* compute_matmul */", FLOAT_PATH)
    assert selected == ["platform.h", "simd.h", "scalar.h", "vector.h", "arithmetic.h", "tanh.h"]
    float_text, fixed_text = (concatenate_headers("apply_tanh(y)", path) for path in SEARCH_PATHS.values())
    assert "tanh_table" in fixed_text and "tanh_table" not in float_text
    assert '#include "' not in fixed_text and "#pragma once" not in fixed_text


def test_header_constants_match_python():
    require_programs("g++")
    constants = {
        "UNKNOWN_ID": text_rules.UNKNOWN_ID,
        "SHAPE_COUNT": text_rules.SHAPE_COUNT,
        "MAX_PREFIX_LENGTH": text_rules.MAX_PREFIX_LENGTH,
        "UPPERCASE_FLAG": tokenizer.UPPERCASE_FLAG,
        "CLASS_BITS": tokenizer.CLASS_BITS,
        **{f"CLASS_{member.name}": member.value for member in tokenizer.CharacterClass},
        "EXP_FRAC_BITS": expressions.EXP_FRAC_BITS,
        "sizeof(input_scaling_t)": INPUT_SCALING_BYTES,
        "sizeof tanh_table": TANH_TABLE_BYTES,
    }
    lines = [f'#include "{name}"' for name in ("tokenizer.h", "exp.h", "scaling.h", "tanh.h")]
    lines += (f"static_assert({name} == {value});" for name, value in constants.items())
    Path("constants.cc").write_text("\n".join(lines))
    run_command("g++", "-std=c++17", "-fsyntax-only", *get_include_flags("fixed"), "constants.cc")


@each_build
def test_float_activations(build):
    kernels, x = load_kernels("float", build), np.linspace(-20, 20, 4001, dtype=np.float32).astype(np.float64)
    np.testing.assert_allclose(kernels.map_elements("tanh", x), np.tanh(x), rtol=0, atol=1e-6)
    np.testing.assert_allclose(kernels.map_elements("sigmoid", x), 1 / (1 + np.exp(-x)), rtol=0, atol=1e-6)
    np.testing.assert_array_equal(kernels.map_elements("relu", x), np.maximum(x, 0))
    np.testing.assert_allclose(kernels.map_elements("exp", 4 * x), np.exp(4 * x), rtol=1e-6)
    np.testing.assert_allclose(kernels.map_elements("sqrt", np.exp(x)), np.exp(x / 2), rtol=1e-6)
    assert np.isfinite(kernels.map_elements("exp", [-1e30, 1e30])).all()


@each_build
def test_fixed_point_activations_on_every_input(build):
    kernels, x = load_kernels("fixed", build), np.arange(-32768, 32768)
    expected_tanh = np.tanh(np.ldexp(x, -expressions.TANH_FRAC_BITS))
    expected_sigmoid = 1 / (1 + np.exp(-np.ldexp(x, -expressions.SIGMOID_FRAC_BITS)))
    np.testing.assert_allclose(kernels.map_elements("tanh", x) / 2**15, expected_tanh, rtol=0, atol=1.3e-4)
    np.testing.assert_allclose(kernels.map_elements("sigmoid", x) / 2**15, expected_sigmoid, rtol=0, atol=1e-4)
    for frac_bits in (4, 15):
        expected_exp = np.minimum(np.exp(np.ldexp(x, -expressions.EXP_FRAC_BITS)) * 2**frac_bits, 32767)
        np.testing.assert_allclose(kernels.map_elements("exp", x, frac_bits), expected_exp, rtol=1e-3, atol=1)


@each_build
def test_rescaling_rounds_and_saturates(build):
    kernels, x = load_kernels("fixed", build), np.arange(-300_000, 300_000, 13)
    np.testing.assert_array_equal(kernels.map_elements("rescale_right", x), np.clip((x + 4) // 8, -32768, 32767))
    np.testing.assert_array_equal(kernels.map_elements("rescale_left", x), np.clip(x * 4, -32768, 32767))


@each_build
def test_soft_float_arithmetic(build):
    kernels, rng = load_kernels("fixed", build), np.random.default_rng(0)
    left, right = np.rint(2 ** rng.uniform(0, 30, (2, 2000))) * rng.choice([-1, 1], (2, 2000))
    a, b = left / 256, right / 256

    def compute_result(name, *operands):
        return decode_soft_floats(kernels.map_elements(name, *operands))

    for name, expected in (("soft_add", a + b), ("soft_subtract", a - b)):
        assert (np.abs(compute_result(name, left, right) - expected) <= 2e-4 * (np.abs(a) + np.abs(b))).all()
    np.testing.assert_allclose(compute_result("soft_multiply", left, right), a * b, rtol=2e-4)
    np.testing.assert_allclose(compute_result("soft_divide", left, right), a / b, rtol=2e-4)
    np.testing.assert_allclose(compute_result("soft_sqrt", np.abs(left)), np.sqrt(np.abs(a)), rtol=2e-4)
    exponents = np.arange(-32768, 32768, 7)
    np.testing.assert_allclose(compute_result("soft_exp", exponents), np.exp(exponents / 1024), rtol=2e-3)
    expected = np.clip(a * 64, -32768, 32767)
    np.testing.assert_allclose(kernels.map_elements("soft_to_fixed", left), expected, rtol=1e-4, atol=0.5)
    assert compute_result("soft_multiply", [0], 5)[0] == 0 and compute_result("soft_divide", [256], 0)[0] > 1e30


@each_build
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 13), (16, 96), (33, 205)])
def test_float_matmul_and_lookup(rows, columns, build):
    kernels, rng = load_kernels("float", build), np.random.default_rng(0)
    matrix, x = rng.normal(size=(rows, columns)).astype(np.float32), rng.normal(size=rows).astype(np.float32)
    layout = pad_array(pack_panels(matrix, 1)), rows, columns, get_panel_width(columns)
    for is_reversed in (0, 1):
        out = pad_array(np.zeros(columns, np.float32))
        kernels.call_kernel("compute_matmul", out, x, *layout, is_reversed)
        np.testing.assert_allclose(out[:columns], x @ matrix, atol=1e-5)
    for column in (0, columns // 2, columns - 1):
        kernels.call_kernel("copy_column", out := np.zeros(rows, np.float32), column, *layout)
        np.testing.assert_array_equal(out, matrix[:, column])


@each_build
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 13), (33, 205), (2000, 3)])
def test_fixed_point_matmul_and_lookup(rows, columns, build):
    kernels, rng = load_kernels("fixed", build), np.random.default_rng(0)
    matrix = quantize_matrix(rng.normal(size=(rows, columns)))
    weights = matrix.values.astype(np.int64) * matrix.multipliers
    arrays = pad_array(pack_panels(matrix.values, 2)), pad_array(matrix.multipliers)
    layout = *arrays, rows, columns, get_panel_width(columns)
    worst_case = np.where(weights[:, 0] < 0, 32767, -32768)  # It maximises the magnitude of the first sum.
    for x, shift in itertools.product((rng.integers(-32768, 32768, rows), worst_case), (12, 20, 26, 32)):
        out = pad_array(np.zeros(columns, np.int16))
        kernels.call_kernel("compute_matmul", out, pad_array(x.astype(np.int16)), *layout, shift)
        np.testing.assert_allclose(out[:columns], np.clip(x @ weights / 2**shift, -32768, 32767), rtol=0, atol=0.55)
    for column in (0, columns // 2, columns - 1):
        kernels.call_kernel("copy_column", out := np.zeros(rows, np.int16), column, *layout)
        np.testing.assert_array_equal(out, weights[:, column])


@each_build
@each_format
def test_pooling(number_format, build):
    kernels, rng, width = load_kernels(number_format, build), np.random.default_rng(0), 11
    is_fixed, scalar_type = number_format == "fixed", SCALAR_TYPES[number_format]
    steps = rng.integers(-9000, -1000, (300, width)).astype(scalar_type)
    logits = rng.integers(-4000, 4000, len(steps))  # With 10 fractional bits.
    maxima, mean, mean_bits, weighted, weighted_bits = (pad_array(np.zeros(width, scalar_type)) for _ in range(5))
    has_values, step_count = np.zeros(1, np.int32), np.zeros(1, np.int32)
    softmax_state = np.zeros(1, ACCUMULATOR_TYPES[number_format]), np.zeros(1, np.int64 if is_fixed else np.float32)
    weight_type = ctypes.c_int if is_fixed else ctypes.c_float
    for values, logit in zip(map(pad_array, steps), logits.tolist(), strict=True):
        kernels.call_kernel("update_max", maxima, has_values, values, width)
        weight = kernels.call_kernel("compute_mean_weight", step_count, result_type=weight_type)
        kernels.call_kernel("update_mean", *((mean, mean_bits) if is_fixed else (mean,)), values, width, weight)
        arguments = (logit, *softmax_state, 10) if is_fixed else (logit / 1024, *softmax_state)
        weight = kernels.call_kernel("compute_attention_weight", *arguments, result_type=weight_type)
        state = (weighted, weighted_bits) if is_fixed else (weighted,)
        kernels.call_kernel("update_mean", *state, values, width, weight)
    np.testing.assert_array_equal(maxima[:width], steps.max(axis=0))
    np.testing.assert_allclose(mean[:width], steps.mean(axis=0), rtol=0, atol=1 if is_fixed else 0.02)
    expected = compute_softmax(logits / 1024) @ steps
    np.testing.assert_allclose(weighted[:width], expected, rtol=0, atol=2 if is_fixed else 0.02)


@each_format
def test_output_activations(number_format):
    kernels = load_kernels(number_format)
    logits = np.random.default_rng(0).integers(-30_000, 30_000, 5000).astype(SCALAR_TYPES[number_format])
    values, out = logits.astype(np.float64) / 1024, np.zeros(len(logits), np.float32)
    for is_compensated, tolerance in ((0, 2e-5), (1, 1e-6)):
        kernels.call_kernel("compute_softmax", out, logits, len(logits), 1 / 1024, is_compensated)
        np.testing.assert_allclose(out, compute_softmax(values), rtol=tolerance)
    kernels.call_kernel("compute_sigmoid", out, logits, len(logits), 1 / 1024)
    np.testing.assert_allclose(out, 1 / (1 + np.exp(-values)), rtol=1e-6)
    assert kernels.call_kernel("find_argmax", np.tile(logits, 2), 2 * len(logits)) == logits.argmax()


@each_format
@pytest.mark.parametrize("step_count", [1, 2, 6])
def test_viterbi_matches_exhaustive_search(step_count, number_format):
    kernels, rng, tag_count = load_kernels(number_format), np.random.default_rng(step_count), 4
    accumulator_type = ACCUMULATOR_TYPES[number_format]
    logits = rng.integers(-9999, 9999, (step_count, tag_count)).astype(SCALAR_TYPES[number_format])
    transitions = rng.integers(-9999, 9999, (tag_count + 1, tag_count + 1)).astype(accumulator_type)
    scores, backpointers = np.zeros(2 * tag_count, accumulator_type), np.zeros(logits.shape, np.uint16)
    min_score = accumulator_type(-(2**29)).item()
    for t in range(step_count):
        kernels.call_kernel("extend_paths", scores, backpointers[t], logits[t], transitions, tag_count, t, min_score)
    path = [kernels.call_kernel("find_best_predecessor", scores, transitions, tag_count, tag_count)]
    for t in range(step_count - 1, 0, -1):
        path.insert(0, backpointers[t, path[0]])

    def score_path(tags):
        return logits[range(step_count), tags].sum() + transitions[[tag_count, *tags], [*tags, tag_count]].sum()

    assert tuple(path) == max(itertools.product(range(tag_count), repeat=step_count), key=score_path)


@each_format
def test_row_scaling(number_format):
    kernels, scalar_type = load_kernels(number_format), SCALAR_TYPES[number_format]
    units = [(0, FROM_LAST_ROW, 0, 10), (1, FROM_MEAN, 3, 100), (2, 0, 0, 0), (2, 1, 0, 0), (1, FROM_MEAN, 0, -1e4)]
    scalings, out = np.array(units, INPUT_SCALING), np.zeros(5, scalar_type)
    row, last_row = np.array([[7, 5, 1], [4, 0, 0]], np.float32)
    kernels.call_kernel("scale_row", out, scalings, 5, 1, 64.0, row, last_row, None, None)
    assert out.tolist() == [30, 200, 0, 64, -32767 if number_format == "fixed" else -50_000]
    scalings["category"][0] = FROM_WINDOW
    shifts, scales = np.array([[1], [4]], np.float32)
    kernels.call_kernel("scale_row", out, scalings, 2, 0, 64.0, row, last_row, shifts, scales)
    assert out[:2].tolist() == [5, 200]


def test_count_scaling():
    kernels, out = load_kernels("fixed"), np.zeros(4, np.int16)
    scalings = np.array(
        [(0, FROM_LAST_ROW, 0, 0), (1, FROM_MEAN, 0, 0), (2, 1, 0, 0), (1, FROM_MEAN, 0, 0)], INPUT_SCALING
    )
    gains_and_offsets = (np.array([[2.5, 0], [0.25, -7], [0, 0], [100, 0]]) * COUNT_ONE).astype(np.int64)
    row, last_row = np.array([[30_000, 1003, 1], [29_000, 0, 0]], np.int16)
    arguments = out, scalings, gains_and_offsets, 4, ctypes.c_int64(64 * 256), row, last_row
    kernels.call_kernel("scale_count_row", *arguments, None, None)
    assert out.tolist() == [2500, 244, 64, 32767]
    scalings["category"][0], gains_and_offsets[0, 0] = FROM_WINDOW, -1
    kernels.call_kernel("scale_count_row", *arguments, *np.array([[200], [400]], np.int64) * COUNT_ONE)
    assert out.tolist() == [-128, 244, 64, 32767]


@pytest.mark.parametrize("is_centered", [0, 1])
def test_window_statistics(is_centered):
    kernels, rows = load_kernels("fixed"), np.random.default_rng(0).integers(20_000, 21_000, (30, 2))
    window = rows[-12:, 0] - rows[-1, 0]
    shift = window.mean() if is_centered else 0
    expected = [shift, np.abs(window - shift).mean()]
    select_row = RowSelector(lambda length, position: length - 12 + position)
    layout = ctypes.c_size_t(2), len(rows), select_row, 12, is_centered
    floats, counts = np.zeros(2, np.float32), np.zeros(2, np.int64)
    kernels.call_kernel("measure_window", floats, floats[1:], rows.astype(np.float32), *layout, 1e-6)
    kernels.call_kernel("measure_count_window", counts, counts[1:], rows.astype(np.int16), *layout)
    np.testing.assert_allclose([floats, counts / COUNT_ONE], [expected, expected], rtol=1e-6)

    kernels.call_kernel("measure_window", floats, floats[1:], np.full(rows.shape, 1e9, np.float32), *layout, 0.5)
    kernels.call_kernel("measure_count_window", counts, counts[1:], np.full(rows.shape, 77, np.int16), *layout)
    assert floats.tolist() == [0, 0.5] and counts.tolist() == [0, 1]


@each_format
def test_unscaling_transposes_runs_and_applies_bounds(number_format):
    means, factors, lower_bounds = np.array([[100, 0], [2, 1], [-1e30, 0]], np.float32)
    features = np.array([-1, 1], np.int16)
    pointers = tuple(array.ctypes.data for array in (means, factors, lower_bounds, features))
    scaling = np.array([((2, 1, 3), pointers)], OUTPUT_SCALING)
    logits, out = np.array([4, -40, 8], SCALAR_TYPES[number_format]), np.zeros((3, 2), np.float32)
    last_row, shifts, scales = (np.array(values, np.float32) for values in ([0, 10], [1], [3]))
    for run in range(2):
        arguments = out, scaling, run, logits, 0.25, last_row, shifts, scales
        load_kernels(number_format).call_kernel("unscale_logits", *arguments)
    assert out.tolist() == [[102, 14], [80, 0], [104, 17]]


def test_count_unscaling_returns_counts_of_non_negative_values():
    columns = np.zeros(1, np.int16)
    scaling = np.array([((1, 1, 3), (0, 0, 0, columns.ctypes.data))], OUTPUT_SCALING)
    target_type = np.dtype([("gain", "i8"), ("offset", "i8"), ("sign", "i1"), ("non_negative", "i1")], align=True)
    targets = np.array([(0, 50 * COUNT_ONE, 1, 1)], target_type)  # The count -50 has the value 0.
    logits, last_row, out = np.array([[8, -400, 32767], [100, 0, 0], [0, 0, 0]], np.int16)
    shifts, scales = np.array([[5], [20]], np.int64) * COUNT_ONE
    arguments = out, scaling, targets, 0, logits, 2, last_row, shifts, scales
    load_kernels("fixed").call_kernel("unscale_count_logits", *arguments)
    assert out.tolist() == [100 + 5 + 2 * 20, -50, 32767]


@each_format
def test_patch_shift_drops_the_first_row(number_format):
    patch = np.arange(6).astype(SCALAR_TYPES[number_format])
    load_kernels(number_format).call_kernel("shift_patch", patch, 3, 2)
    assert patch[:4].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(("word", "expected"), [(2, [2, 9, 7, 4]), (3 + 6 * 5 + 2, [text_rules.UNKNOWN_ID, 9, 6, 2])])
def test_token_id_is_split_into_embedding_indices(word, expected):
    indices = np.zeros(4, np.int32)
    suffixes, prefixes = np.array([[0, 0, 7], [0, 0, 4]], np.uint32)
    load_kernels("float").call_kernel(
        "split_token_id", indices, word * text_rules.SHAPE_COUNT + 9, 3, 5, suffixes, prefixes
    )
    assert indices.tolist() == expected


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (5, 2), (3, 3), (3, 5)])
def test_row_buffer_holds_each_window(length, stride):
    kernels, stream = load_kernels("float"), np.arange(60, dtype=np.int16).reshape(-1, 3)
    rows, count, windows = np.zeros((length, 3), np.int16), np.zeros(1, np.int32), []
    layout = ctypes.c_size_t(6), length, stride
    for row in stream:
        if kernels.call_kernel("append_row", rows, count, row, *layout):
            windows.append(rows.tolist())
            kernels.call_kernel("drop_rows", rows, count, *layout)
    assert windows == [stream[end - length : end].tolist() for end in range(length, len(stream) + 1, stride)]


@pytest.mark.parametrize("plan", [StreamPlan(7, 1, 2), StreamPlan(12, 1, 5), StreamPlan(12, 3, 3)])
def test_oldest_staggered_state_follows_the_stream_plan(plan):
    kernels, fields = load_kernels("float"), np.array([plan.patch, plan.period, plan.state_count, 1], np.uint32)
    clock, row_counts = 0, [0] * plan.state_count
    for row_count in range(1, 60):
        for index in range(plan.state_count):
            is_restarted = kernels.call_kernel("is_restart_due", fields, clock, index) and clock % plan.patch == 0
            row_counts[index] = 1 if is_restarted else row_counts[index] + 1
        assert row_counts[kernels.call_kernel("get_state_index", fields, clock, 0)] == plan.get_context_length(
            row_count
        )
        assert kernels.call_kernel("is_patch_complete", fields, clock) == (row_count % plan.patch == 0)
        clock = kernels.call_kernel("get_next_clock", fields, clock)


@pytest.mark.parametrize("value", [0, -3e38, 1e-45, np.nan, np.inf, -np.inf])
def test_finite_check(value):
    values = np.array([1, value, 2], np.float32)
    assert load_kernels("float").call_kernel("is_all_finite", values, ctypes.c_size_t(3)) == np.isfinite(value)


def test_utf8_decoding_matches_python():
    kernels = load_kernels("float")
    boundaries = [0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    for start, tail in itertools.product(itertools.product(boundaries, repeat=2), (b"", b"\x80", b"\xbf\xbf")):
        encoded = bytes(start) + tail
        text = encoded.decode(errors="replace")
        is_valid = text.encode() == encoded
        assert kernels.call_kernel("is_valid_utf8", encoded) == is_valid
        if is_valid:
            assert kernels.call_kernel("decode_utf8", ctypes.byref(ctypes.c_char_p(encoded))) == ord(text[0])


def test_tokenizer_with_explicit_tables():
    entries = [b"", b"<unk>", "äb".encode(), b"b", b"!"]
    word, symbol, ignored = (tokenizer.CharacterClass[name] for name in ("WORD", "SYMBOL", "IGNORED"))
    classes = {0: ignored, ord("!"): symbol, ord("A"): word}
    character_tables = [
        [start << tokenizer.CLASS_BITS | character_class for start, character_class in classes.items()],
        [0xAD, 0xAE],  # The soft hyphen is invisible.
        [ord("A"), 0x308, ord("Ä")],
        [ord("B"), ord("b"), ord("Ä"), ord("ä")],
    ]
    tables = [np.array(table, np.uint32) for table in character_tables]
    entry_tables = [
        np.frombuffer(b"".join(entries), np.uint8),
        np.cumsum([0, *map(len, entries)]).astype(np.uint32),
        np.argsort(entries).astype(np.uint32),
    ]
    counted_table = np.dtype([("address", np.uintp), ("count", "i4")], align=True)
    layout = np.dtype([("tables", counted_table, 4), ("entries", np.uintp, 3), ("sizes", "i4", 5)], align=True)
    fields = [(t.ctypes.data, t.size) for t in tables], [t.ctypes.data for t in entry_tables], [5, 0, 0, 6, 1]
    description = np.array([fields], layout)

    def read_ids(text):
        encoded, ids = text.encode(), []
        cursor = ctypes.c_char_p(encoded)
        while token_id := load_kernels("float").call_kernel(
            "read_token_id", description, ctypes.byref(cursor), len(ids)
        ):
            ids.append(token_id)
        return ids

    assert read_ids("\u00adA\u0308\u00adB b!bb <unk>") == [2, 3, 4, 1, 1]
    assert read_ids("b " * 9) == [3] * 6
    assert read_ids("  ") == [1]
