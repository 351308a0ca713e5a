from collections.abc import Iterator

from rnnbuild.graph import Cell, Node, sigmoid, tanh
from rnnbuild.graph.cells.gates import Gates
from rnnbuild.utils.options import ValidationIssue, Width


class Lstm(Gates):
    """Long short-term cell_state: c' = f c + i g, h' = o tanh(c'). Gates are stored as i, f, g, o."""

    peephole: bool = False
    """The input and forget gates also see the old cell state, and the output gate the new one."""
    coupled: bool = False
    """The input gate is one minus the forget gate, which saves a quarter of the weights."""
    forget_bias: float = 1.0
    """The starting value of the forget gate's bias."""
    projection: Width | None = None
    """Project the output, which is also the recurrent input, to this width."""

    def step(self, cell: Cell, x: Node) -> Node:
        h = cell.state("h", self.projection)
        c = cell.state("c")

        def compute_gate(name: str, cell_state: Node, bias: float = 0.0) -> Node:
            logits = cell.affine(name, x, h, bias=bias)
            if self.peephole:
                logits = logits + cell.weight(f"{name}_peephole") * cell_state
            return sigmoid(logits)

        i = None if self.coupled else compute_gate("input", c)
        f = compute_gate("forget", c, self.forget_bias)
        g = tanh(cell.affine("candidate", x, h))
        new_c = g + f * (c - g) if i is None else f * c + i * g
        new_h = compute_gate("output", new_c) * tanh(new_c)
        if self.projection:
            new_h = cell.project("projection", new_h, self.projection)
        cell.update(c, new_c)
        return cell.update(h, new_h)

    def find_issues(self) -> Iterator[ValidationIssue]:
        if not self.bias:
            yield from self.reject_ignored_options("with `bias: false`", "forget_bias")
