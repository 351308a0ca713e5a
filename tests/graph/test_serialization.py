"""The JSON form of a cell's equations, which saved models contain."""

import json

import pytest

from rnnbuild.graph import Equations
from rnnbuild.graph.cells import trace_cell
from rnnbuild.graph.cells.lstm import Lstm
from rnnbuild.graph.nodes import Buffer, Op

OP_INDEX = 0
OFFSET_INDEX = 4


@pytest.fixture
def stored():
    gates = Lstm(peephole=True, rank=2, projection=4, layer_norm=True)
    return json.loads(json.dumps(trace_cell("lstm", gates, 5, 9, recurrent_dropout=0.1, zoneout=0.2).to_json()))


def get_stored_objects(stored):
    weight = stored["weights"][0]
    return {"equations": stored, "weight": weight, "weight part": weight["parts"][0]}


def test_equations_round_trip(stored):
    assert json.loads(json.dumps(Equations.from_json(stored).to_json())) == stored


def test_stored_names_do_not_change(stored):
    assert {kind: " ".join(value) for kind, value in get_stored_objects(stored).items()} == {
        "equations": "input_width weights nodes states output recurrent_dropout zoneout",
        "weight": "name rows parts",
        "weight part": "name width initial",
    }
    stored_ops = "constant read vector add subtract multiply divide maximum tanh sigmoid relu exp sqrt"
    assert {*stored_ops.split(), "product", "slice", "total", "spread"} <= set(Op)
    assert {"input", "state", "dropout", "zoneout"} <= set(Buffer)


@pytest.mark.parametrize("kind", ["equations", "weight", "weight part"])
def test_unknown_key_is_rejected(stored, kind):
    get_stored_objects(stored)[kind]["scale"] = 2
    with pytest.raises(ValueError, match=f"Unknown key 'scale' in the stored {kind}"):
        Equations.from_json(stored)


@pytest.mark.parametrize(("kind", "key"), [("equations", "zoneout"), ("weight", "parts"), ("weight part", "initial")])
def test_missing_key_is_rejected(stored, kind, key):
    del get_stored_objects(stored)[kind][key]
    with pytest.raises(ValueError, match=f"Missing key '{key}' in the stored {kind}"):
        Equations.from_json(stored)


@pytest.mark.parametrize("kind", ["node", "state"])
def test_extra_field_is_rejected(stored, kind):
    stored[f"{kind}s"][0].append(2)
    with pytest.raises(ValueError, match=f"A stored {kind} must have the fields"):
        Equations.from_json(stored)


@pytest.mark.parametrize(("op", "message"), [("gelu", "'gelu' is not a valid Op"), ("softmax", "corrupt: a softmax")])
def test_op_that_no_cell_can_contain_is_rejected(stored, op, message):
    next(node for node in stored["nodes"] if node[OP_INDEX] == "tanh")[OP_INDEX] = op
    with pytest.raises(ValueError, match=message):
        Equations.from_json(stored)


def test_out_of_range_offset_is_rejected():
    stored = trace_cell("lstm", Lstm(peephole=True, rank=2, projection=4, layer_norm=True), 5, 9).to_json()
    nodes = [node for node in stored["nodes"] if node[OP_INDEX] in ("read", "vector", "slice")]
    assert nodes
    for node in nodes:
        node[OFFSET_INDEX] += 1000
        with pytest.raises(ValueError, match="corrupt"):
            Equations.from_json(stored)
        node[OFFSET_INDEX] -= 1000
