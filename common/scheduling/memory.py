"""Who may grow in a KV pool, and who has to leave it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from common.scheduling.tenant import Priority, Tenant

T = TypeVar("T")


def can_all_finish(total: int, demands: list[tuple[int, int]]) -> bool:
    """The banker's check, on the blocks that each sequence may still need and those that it holds.

    Interactive streams are never preempted, so the pool must always let them finish one after another.
    """
    free = total - sum(held for _, held in demands)
    for to_come, held in sorted(demands):
        if max(0, to_come) > free:
            return False
        free += held
    return True


def gives_way_to_prompt(holder: Priority, is_streaming: bool, waiting: Priority) -> bool:
    """Whether a sequence must leave its blocks to a prompt that is ready and waits for them."""
    if holder is not Priority.BACKGROUND:
        return False
    return waiting is Priority.INTERACTIVE or (waiting is Priority.NORMAL and not is_streaming)


def preemption_order(oldest_first: Iterable[T], tenant_of: Callable[[T], Tenant]) -> list[T]:
    """The last has the least right to stay: the youngest of the client with the most, in the lowest priority."""
    held: Counter[Tenant] = Counter()
    ranks = {}
    for item in oldest_first:
        tenant = tenant_of(item)
        held[tenant] += 1
        ranks[item] = -tenant.priority, held[tenant] / tenant.weight
    return sorted(ranks, key=ranks.__getitem__)
