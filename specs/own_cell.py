from rnnbuild.graph import Cell, Node, sigmoid, tanh


def minimal_gated(cell: Cell, x: Node) -> Node:
    """One gate both resets the state and decides how much of it is replaced."""
    h = cell.state("h")
    f = sigmoid(cell.affine("forget", x, h))
    candidate = tanh(cell.affine("candidate", x, f * h))
    return cell.update(h, (1 - f) * h + f * candidate)
