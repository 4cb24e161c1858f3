"""What routers have asked of a node for the sake of others on its device."""

import time

from common.rpc.protocol import Hush, Lend
from common.scheduling.aging import PATIENCE
from common.scheduling.tenant import Priority


class Courtesy:
    def __init__(self) -> None:
        self.background_due_s = 0.0
        self._askers: dict[type, set[bytes]] = {Hush: set(), Lend: set()}

    @property
    def least_priority(self) -> Priority:
        """While the node is hushed, Background steps get a small share of its time."""
        is_hushed = self._askers[Hush] and time.monotonic() < self.background_due_s
        return Priority.NORMAL if is_hushed else Priority.BACKGROUND

    @property
    def should_lend(self) -> bool:
        return bool(self._askers[Lend])

    def receive(self, peer: bytes, message: Hush | Lend) -> None:
        askers = self._askers[type(message)]
        (askers.add if message.is_on else askers.discard)(peer)

    def peer_lost(self, peer: bytes) -> None:
        for askers in self._askers.values():
            askers.discard(peer)

    def note_step(self, priority: Priority, elapsed_s: float) -> None:
        if priority is Priority.BACKGROUND:
            self.background_due_s = time.monotonic() + PATIENCE[priority] * elapsed_s
