"""Divides a graph into kernel calls, such as matmuls, and loops that each fuse many elementwise operations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rnnbuild.graph.nodes import Node, Op, sort_topologically

CALL_OPS = (Op.MATMUL, Op.LOOKUP, Op.CONCAT)
MEMORY_OPS = (Op.READ, Op.VECTOR, Op.SLICE)
CROSS_UNIT_OPS = (Op.BROADCAST, Op.REDUCE_SUM)
RECOMPUTED_OPS = (Op.CONSTANT, Op.BROADCAST)  # Cheaper to compute at each use than to store.


class Schedule:
    """Calls have odd levels and loops have even ones. Nodes of one level and one width share a loop."""

    def __init__(self, states: Mapping[Node, Node], outputs: Sequence[Node]) -> None:
        self._roots = [*states.values(), *outputs]
        self.nodes = sort_topologically(self._roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self._levels: dict[Node, int] = {}
        for node in self.nodes:
            min_level = max((self._levels[arg] for arg in node.args), default=0)
            if node.op in CROSS_UNIT_OPS:
                min_level += 1
            self._levels[node] = min_level | 1 if node.op in CALL_OPS else min_level + min_level % 2
            for arg in node.args:
                self.users[arg].append(node)
        for node in reversed(self.nodes):  # A value that is computed as late as possible seldom needs to be stored.
            if node.op not in (*CALL_OPS, *MEMORY_OPS) and not self._is_read_as_array(node):
                self._levels[node] = min(self._levels[user] for user in self.users[node])

    @property
    def groups(self) -> list[list[Node]]:
        """In execution order: either one call, or the nodes that one loop stores."""
        groups: dict[tuple[int, int], list[Node]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            if self.is_stored(node):
                groups[self._levels[node], index if node.op in CALL_OPS else node.width].append(node)
        return [groups[key] for key in sorted(groups)]

    def is_stored(self, node: Node) -> bool:
        if node.op in MEMORY_OPS:
            return False
        if node.op in CALL_OPS or self._is_read_as_array(node):
            return True
        is_used_later = any(self._levels[user] != self._levels[node] for user in self.users[node])
        return is_used_later and node.op not in RECOMPUTED_OPS

    def can_overwrite(self, state: Node, next_value: Node) -> bool:
        """Return whether `next_value` can be stored directly in the memory of `state`."""
        max_level = self._levels[next_value] - 1 if next_value.op in CALL_OPS else self._levels[next_value]
        is_dead = all(user.op not in CROSS_UNIT_OPS and self._levels[user] <= max_level for user in self.users[state])
        return is_dead and self.is_stored(next_value) and state not in self._roots

    def _is_read_as_array(self, node: Node) -> bool:
        return node in self._roots or any(user.op in (*CALL_OPS, *CROSS_UNIT_OPS) for user in self.users[node])
