from typing import Literal

from rnnbuild.graph import Cell, Node, sigmoid, tanh
from rnnbuild.graph.cells.gates import Gates


class Gru(Gates):
    """The gated recurrent unit: h' = z h + (1 - z) n. Gates are stored as update, reset, candidate."""

    reset: Literal["after", "before", "none"] = "after"
    """Whether the reset gate acts after the recurrent product, before it, or is left out."""

    def step(self, cell: Cell, x: Node) -> Node:
        h = cell.state("h")
        z = sigmoid(cell.affine("update", x, h))
        if self.reset == "none":
            n = tanh(cell.affine("candidate", x, h))
        else:
            r = sigmoid(cell.affine("reset", x, h))
            if self.reset == "before":
                n = tanh(cell.affine("candidate", x, r * h))
            else:
                n = tanh(cell.affine("candidate", x) + r * cell.affine("recall", h))
        return cell.update(h, n + z * (h - n))
