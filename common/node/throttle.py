"""What routers have asked of a node for the sake of others on its device."""

import time

from common.rpc.protocol import PauseBackground, YieldCores
from common.scheduling.aging import STARVATION_LIMITS
from common.scheduling.tenant import Priority


class Throttle:
    def __init__(self) -> None:
        self.background_due_s = 0.0
        self._askers: dict[type, set[bytes]] = {PauseBackground: set(), YieldCores: set()}

    @property
    def least_priority(self) -> Priority:
        """While the node is paused, Background steps get a small share of its time."""
        is_paused = self._askers[PauseBackground] and time.monotonic() < self.background_due_s
        return Priority.NORMAL if is_paused else Priority.BACKGROUND

    @property
    def should_yield_cores(self) -> bool:
        return bool(self._askers[YieldCores])

    def receive(self, peer: bytes, message: PauseBackground | YieldCores) -> None:
        askers = self._askers[type(message)]
        (askers.add if message.is_on else askers.discard)(peer)

    def peer_lost(self, peer: bytes) -> None:
        for askers in self._askers.values():
            askers.discard(peer)

    def note_step(self, priority: Priority, elapsed_s: float) -> None:
        if priority is Priority.BACKGROUND:
            self.background_due_s = time.monotonic() + STARVATION_LIMITS[priority] * elapsed_s
