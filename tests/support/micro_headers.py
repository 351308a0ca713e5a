"""TFLite Micro's wheel has no headers. These stubs forward the wrapper's few calls to the wheel's interpreter."""

import ctypes
import re
from pathlib import Path

import numpy as np
from tflite_micro import runtime

from tests.support import synthetic_data
from tests.support.firmware import STRICT_FLAGS, run_command

INTERPRETER = """
#pragma once
#include <stddef.h>
#include <stdint.h>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { union { void *data; } data; };
extern "C" { extern void *(*bridge)(char request, const void *model, size_t argument); }
namespace tflite {
struct Model;
struct MicroOpResolver {};
inline const Model *GetModel(const void *data) { return static_cast<const Model *>(data); }
class MicroInterpreter {
    const Model *model;
    size_t arena_size;
    TfLiteTensor tensor;
    TfLiteTensor *get_tensor(char request, size_t index) {
        tensor.data.data = bridge(request, model, index);
        return &tensor;
    }
public:
    MicroInterpreter(const Model *m, const MicroOpResolver &, uint8_t *, size_t size) : model(m), arena_size(size) {}
    TfLiteStatus AllocateTensors() { return bridge('a', model, arena_size) ? kTfLiteOk : kTfLiteError; }
    TfLiteStatus Invoke() { return bridge('r', model, 0) ? kTfLiteOk : kTfLiteError; }
    TfLiteTensor *input(size_t index) { return get_tensor('i', index); }
    TfLiteTensor *output(size_t index) { return get_tensor('o', index); }
};
}
"""
RESOLVER = """
#pragma once
#include "micro_interpreter.h"
namespace tflite {
template <unsigned capacity> class MicroMutableOpResolver : public MicroOpResolver {
    unsigned op_count = 0;
public:
%s
};
}
"""
ADD_OP = "TfLiteStatus Add%s() { return ++op_count > capacity ? kTfLiteError : kTfLiteOk; }"
HARNESS = """
extern "C" {
void *(*bridge)(char, const void *, size_t);
uint32_t words[9999], word_count;
int run_main() { return all(); }
}
void show(uint32_t word) { words[word_count++] = word; }
"""
ALLOCATE, INVOKE, GET_INPUT, GET_OUTPUT = b"a", b"r", b"i", b"o"
Bridge = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char, ctypes.c_void_p, ctypes.c_size_t)


def run_wrapper(main):
    """Return the words that `main` prints, when linked with the wrapper in `micro/`."""
    library = ctypes.CDLL(str(compile_wrapper(main)))
    model_size = int(re.search(r"DATA_BYTES (\d+)", Path("micro/model.h").read_text())[1])
    interpreter, inputs, outputs = None, {}, {}

    @Bridge
    def handle_request(request, model, argument):
        nonlocal interpreter
        if request == ALLOCATE:
            interpreter = runtime.Interpreter.from_bytes(ctypes.string_at(model, model_size), arena_size=argument)
        elif request == INVOKE:
            for index, array in inputs.items():
                interpreter.set_input(array, index)
            interpreter.invoke()
        elif request == GET_INPUT:
            details = interpreter.get_input_details(argument)
            return inputs.setdefault(argument, np.zeros(details["shape"], details["dtype"])).ctypes.data
        elif request == GET_OUTPUT:
            outputs[argument] = interpreter.get_output(argument)
            return outputs[argument].ctypes.data
        return 1

    ctypes.c_void_p.in_dll(library, "bridge").value = ctypes.cast(handle_request, ctypes.c_void_p).value
    assert library.run_main() == 0
    word_count = ctypes.c_uint32.in_dll(library, "word_count").value
    return np.array((ctypes.c_uint32 * word_count).in_dll(library, "words"))


def compile_wrapper(main):
    """Return the path of a shared library with the wrapper. The resolver has the ops that the wheel registers."""
    binary = Path(runtime._runtime.__file__).read_bytes()
    ops = {name.decode().title().replace("_", "") for name in re.findall(rb"Register_([A-Z0-9_]+)Ev", binary)}
    resolver = RESOLVER % "\n".join(ADD_OP % op for op in ops)
    synthetic_data.write_file("tensorflow/lite/micro/micro_interpreter.h", INTERPRETER)
    synthetic_data.write_file("tensorflow/lite/micro/micro_mutable_op_resolver.h", resolver)
    # The workspace must be constructed after `bridge` is set.
    main = main.replace("static model_workspace w;", "").replace("int main(void) {", "int all() { model_workspace w;")
    sources = synthetic_data.write_file("main.cc", main + HARNESS), "micro/model.cc", "micro/model_data.cc"
    path = Path("wrapper.so").absolute()
    flags = "-std=c++17", *STRICT_FLAGS, "-fno-exceptions", "-shared", "-fPIC", "-I.", "-Imicro"
    run_command("g++", *flags, *sources, "-o", path)
    return path
