"""Pooling as additional states of a scan, which start as zeros and take in one step at a time."""

from rnnbuild.compiler.graphs import make_placeholder, take_maximum
from rnnbuild.compiler.ir import Pooling
from rnnbuild.graph.nodes import Node, exp, relu

LARGE_VALUE = 1e30  # Subtracted from a running maximum until the first step has set it.


def build_pooling(kind: str, name: str, output: Node, attention: Node | None, cell_states: dict[Node, Node]) -> Pooling:
    """Return the pooling of `output` for the scan `name`. Only the kind `attention` has an `attention` logit."""
    pooled = make_placeholder(f"{name}_pool", output.width)
    count = make_placeholder(f"{name}_count", 1)
    initial_offset = relu(1 - count) * LARGE_VALUE
    if kind == "last":
        if (state := next((old for old, new in cell_states.items() if new is output), None)) is not None:
            return Pooling(kind, None, {}, state)
        return Pooling(kind, None, {pooled: output}, pooled)
    if kind == "max":
        states = {pooled: take_maximum(output, pooled - initial_offset), count: take_maximum(count, 1)}
        return Pooling(kind, None, states, pooled)
    if kind == "mean":
        return Pooling(kind, None, {pooled: pooled + output, count: count + 1}, pooled / take_maximum(count, 1))

    # An online softmax. Its terms are relative to the largest logit so far, so they cannot overflow.
    assert attention is not None
    old_maximum = make_placeholder(f"{name}_largest", 1)
    new_maximum = take_maximum(attention, old_maximum - initial_offset)
    decay = exp(-relu(new_maximum - old_maximum))
    weight = exp(attention - new_maximum)
    states = {pooled: pooled * decay + output * weight, count: count * decay + weight, old_maximum: new_maximum}
    return Pooling(kind, attention, states, pooled / take_maximum(count, 1))
