from rnnbuild.graph import Cell, Node, sigmoid, tanh
from rnnbuild.graph.cells.gates import Gates


class FastGrnn(Gates):
    """FastGRNN (Kusupati et al. 2018): h' = z h + (zeta (1 - z) + nu) n, where z and n share matrices."""

    def step(self, cell: Cell, x: Node) -> Node:
        h = cell.state("h")
        shared = cell.linear("shared", x, h)
        z = sigmoid(cell.add_bias("update", shared, 1.0))
        n = tanh(cell.add_bias("candidate", shared))
        zeta = sigmoid(cell.weight("zeta", 1.0, width=1))
        nu = sigmoid(cell.weight("nu", -4.0, width=1))
        return cell.update(h, z * h + (zeta * (1 - z) + nu) * n)
