"""Quantised TFLite graphs avoid the patterns that runtimes other than the installed ones compute incorrectly."""

import pytest
from ai_edge_litert import schema_py_generated as schema

from rnnbuild.compiler.backends.tflite.model import build_litert_model, build_micro_model
from tests.support.export_jobs import get_catalog_context
from tests.support.model_catalog import MODEL_CATALOG

OPERATORS = schema.BuiltinOperator


def iterate_subgraphs(model):
    """Yield the tensors of each subgraph, and its operators with their builtin codes."""
    root = schema.ModelT.InitFromPackedBuf(model.to_bytes())
    for graph in root.subgraphs:
        yield graph.tensors, [(root.operatorCodes[op.opcodeIndex].builtinCode, op) for op in graph.operators]


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_dequantized_constants_feed_only_fully_connected(name):
    """XNNPACK in TFLite 2.12 to 2.17 gives wrong values or NaN when one feeds a MUL."""
    context, consumers = get_catalog_context(name, quantize=True), set()
    for tensors, operators in iterate_subgraphs(build_litert_model(context.tflite_program)):
        dequantized = {
            op.outputs[0] for code, op in operators if code == OPERATORS.DEQUANTIZE and tensors[op.inputs[0]].buffer
        }
        consumers |= {code for code, op in operators if dequantized.intersection(op.inputs)}
    assert consumers == {OPERATORS.FULLY_CONNECTED}


@pytest.mark.parametrize("name", MODEL_CATALOG)
def test_micro_matrices_are_int8_with_one_scale(name):
    """The 16-bit FULLY_CONNECTED of CMSIS-NN rejects a scale for each column, and Espressif's has ignored them."""
    context, formats = get_catalog_context(name, quantize=True), set()
    for tensors, operators in iterate_subgraphs(build_micro_model(context.tflite_program, context.max_steps)):
        for source, matrix in (op.inputs for code, op in operators if code == OPERATORS.FULLY_CONNECTED):
            formats.add((tensors[source].type, tensors[matrix].type, len(tensors[matrix].quantization.scale)))
    assert formats == {(schema.TensorType.INT16, schema.TensorType.INT8, 1)}
