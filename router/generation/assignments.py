"""What one attempt counts for in the load of its nodes, before their statuses could show it."""

from collections import Counter

from router.cluster.node import Node


class Assignments:
    def __init__(self) -> None:
        self._counts = Counter[Node]()
        self._prompt: tuple[Node, int] | None = None

    def __contains__(self, node: Node) -> bool:
        """Whether the attempt still depends on this node."""
        return node in self._counts

    def add(self, node: Node) -> None:
        """The request, or one of its pieces."""
        node.assigned += 1
        self._counts[node] += 1

    def remove(self, node: Node) -> None:
        node.assigned -= self._counts.pop(node, 0)

    def queue_prompt(self, node: Node, tokens: int) -> None:
        self.clear_prompt()
        node.assigned_tokens += tokens
        self._prompt = node, tokens

    def clear_prompt(self) -> None:
        if self._prompt:
            node, tokens = self._prompt
            node.assigned_tokens -= tokens
        self._prompt = None

    def clear(self) -> None:
        self.clear_prompt()
        for node in list(self._counts):
            self.remove(node)
