"""How often a request is resumed: through any run of other people's faults, but not until it has crashed the fleet."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from common.rpc.protocol import Role
from router.cluster.groups import NodeGroup
from router.cluster.node import Node
from router.errors import RequestError

PROGRESS_TOKENS = 8  # prefill gives one even to a request that crashes decode
_MAX_IN_A_ROW, _MAX_IN_ALL = 6, 20
_MAX_DEATHS = 3
_DELAY_S = 0.05
_HEAD_START_S = 2


class Retries:
    def __init__(self) -> None:
        self.suspicions = Counter[str]()
        """By node, the faults that it had a part in."""
        self._dead: dict[str, Role] = {}
        self._in_a_row = self._in_all = 0

    @property
    def delay_s(self) -> float:
        """A peer may report a dead node just before we notice it ourselves. Wait this long before `count`."""
        return _DELAY_S * (1 + self._in_a_row)

    def count(self, reason: str, suspects: Sequence[Node], tokens: int) -> None:
        """For an attempt that was interrupted after so many tokens. Raises a 503 if it was the last."""
        if tokens >= PROGRESS_TOKENS:
            self._dead.clear()
            self._in_a_row = 0
        if any(node.lost and node.is_draining for node in suspects):
            return
        self.suspicions.update(node.status.id for node in suspects)
        self._dead |= {node.status.id: node.status.role for node in suspects if node.lost}
        self._in_a_row, self._in_all = self._in_a_row + 1, self._in_all + 1
        if self._in_a_row >= _MAX_IN_A_ROW or self._in_all >= _MAX_IN_ALL:
            message = f"the request failed {self._in_all} times; last: {reason}"
            raise RequestError(message, status=503, code="interrupted")

    def check(self, group: NodeGroup) -> None:
        """Raises a 503 unless the request may try this group. After two deaths, it does not get a role's last node."""
        for role in dict.fromkeys(self._dead.values()):
            alive = group.ids_of(role)
            count = sum(each is role and id_ not in alive for id_, each in self._dead.items())  # else it is back
            allowed = _MAX_DEATHS - 1 if len(alive) == 1 else _MAX_DEATHS  # so a role of three or more survives
            if count >= allowed:
                message = (
                    f"{count} {role} nodes in a row died or froze while they ran this request, so it is not tried again"
                )
                raise RequestError(message, status=503, code="crashes_nodes")


class HeadStart:
    """After a fault, the streams that it interrupted resume before the requests that had made no progress.

    If one of those was the cause, the streams have by then gone on far enough not to be blamed for its next crash.
    """

    def __init__(self) -> None:
        self._streams: dict[Retries, asyncio.Future[None]] = {}

    def begin(self, stream: Retries) -> None:
        self._streams.setdefault(stream, asyncio.get_running_loop().create_future())

    def end(self, stream: Retries) -> None:
        if has_gone_on := self._streams.pop(stream, None):
            has_gone_on.set_result(None)

    @contextmanager
    def ending(self, stream: Retries) -> Iterator[None]:
        try:
            yield
        finally:
            self.end(stream)

    async def wait(self) -> bool:
        """Whether there was any stream to wait for."""
        if streams := list(self._streams.values()):
            await asyncio.wait(streams, timeout=_HEAD_START_S)
        return bool(streams)
