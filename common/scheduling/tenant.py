"""Whose work something is, and how urgent."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated

import msgspec


class Priority(IntEnum):
    BACKGROUND = 0
    NORMAL = 1
    INTERACTIVE = 2


class Tenant(msgspec.Struct, frozen=True, array_like=True):
    client: str = ""
    weight: Annotated[float, msgspec.Meta(ge=1e-3, le=1e6)] = 1.0
    priority: Priority = Priority.NORMAL


DEFAULT_TENANT = Tenant()


def by_priority(amounts: Iterable[tuple[Priority, int]]) -> list[int]:
    totals = [0] * len(Priority)
    for priority, amount in amounts:
        totals[priority] += amount
    return totals
