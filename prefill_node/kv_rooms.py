"""The rooms in which a prefill node offers KV, on either engine. An attempt ends here when its room closes."""

from common.node.server import NodeServer
from common.rpc.protocol import FailureKind, Prefill
from common.transfer.pages import Pages


class KvRooms:
    """Work without a KV ticket has no room, and these calls pass it over."""

    def __init__(self, node: NodeServer, pool: Pages | None) -> None:
        self._node = node
        self._attempt_by_room: dict[int, int] = {}
        self._rooms = node.open_outbox(pool, self._closed, self._attempt_by_room).rooms

    def open(self, work: Prefill) -> None:
        if work.kv:
            self._rooms.open(work.kv.bootstrap_room)
            self._attempt_by_room[work.kv.bootstrap_room] = work.attempt

    def offer(self, work: Prefill, blocks: list[int], last: bool) -> None:
        if work.kv:
            self._rooms.offer(work.kv.bootstrap_room, blocks, last)

    def abort(self, work: Prefill, reason: str) -> None:
        """Call this before the blocks are freed, so that no copy of them is confirmed."""
        if work.kv:
            del self._attempt_by_room[work.kv.bootstrap_room]
            self._rooms.abort(work.kv.bootstrap_room, reason)

    def _closed(self, room: int, failure: str | None) -> None:
        attempt = self._attempt_by_room.get(room)
        if attempt is not None and failure:
            self._node.fail(attempt, FailureKind.TRANSFER, f"could not hand over the KV: {failure}")
        elif attempt is not None:
            self._node.drop(attempt, "the KV was handed over")
        self._node.changed()
