"""Tells each node what the others on its device are busy with, for `common/scheduling/cores.py`."""

from collections.abc import Iterable

from common.rpc.protocol import Neighbours
from router.cluster.node import Node


class Neighbourhoods:
    def __init__(self) -> None:
        self._by_node: dict[Node, list[Node]] = {}

    def regroup(self, nodes: Iterable[Node]) -> None:
        by_device: dict[object, list[Node]] = {}
        for node in nodes:
            if node.status.device:
                by_device.setdefault(node.cores_id, []).append(node)
        self._by_node = {node: sharing for sharing in by_device.values() for node in sharing}
        for sharing in by_device.values():
            _tell(sharing)

    def on_busy(self, node: Node) -> None:
        _tell(self._by_node.get(node, []))


def _tell(sharing: list[Node]) -> None:
    """A node that has always been alone hears nothing, and so says nothing."""
    for node in sharing:
        if len(sharing) > 1 or node.neighbours:
            node.tell_neighbours(Neighbours([other.demand for other in sharing if other.demand and other is not node]))
