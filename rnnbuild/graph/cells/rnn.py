from typing import Literal

from rnnbuild.graph import Cell, Node, relu, tanh
from rnnbuild.graph.cells.gates import Gates


class Rnn(Gates):
    """The vanilla cell: h' = f(W x + U h + b)."""

    activation: Literal["tanh", "relu"] = "tanh"
    """The function applied to the new state."""

    def step(self, cell: Cell, x: Node) -> Node:
        h = cell.state("h")
        activation = {"tanh": tanh, "relu": relu}[self.activation]
        return cell.update(h, activation(cell.affine("hidden", x, h)))
