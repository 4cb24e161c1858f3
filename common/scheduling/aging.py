"""Which priority goes next: the highest, unless a lower one has been passed over too often."""

import math
from collections.abc import Collection

from common.scheduling.tenant import Priority

STARVATION_LIMITS = {Priority.BACKGROUND: 16, Priority.NORMAL: 4}
_BACKGROUND_STEP_SHARE = 0.25


def step_tokens(chunk_tokens: int, priority: Priority) -> int:
    """Background prompts run in short steps, because more urgent work has to wait for the end of one."""
    return math.ceil(chunk_tokens * _BACKGROUND_STEP_SHARE) if priority is Priority.BACKGROUND else chunk_tokens


class PriorityAging:
    def __init__(self) -> None:
        self._passes = dict.fromkeys(STARVATION_LIMITS, 0)

    def is_overdue(self, priority: Priority) -> bool:
        return priority in STARVATION_LIMITS and self._passes[priority] >= STARVATION_LIMITS[priority]

    def choose(self, ready: Collection[Priority]) -> Priority:
        return min(filter(self.is_overdue, ready), default=max(ready))

    def note(self, chosen: Priority, ready: Collection[Priority]) -> None:
        for priority, count in self._passes.items():
            self._passes[priority] = count + 1 if priority in ready and priority != chosen else 0

    def take(self, ready: Collection[Priority]) -> Priority:
        chosen = self.choose(ready)
        self.note(chosen, ready)
        return chosen
