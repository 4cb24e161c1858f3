"""Ends a node whose step has hung. Its routers then resume its requests, and its supervisor starts it again."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from common.errors import FatalError
from common.supervisor.abort import aborting_after

_TICK_S = 0.5


@asynccontextmanager
async def watching_steps(
    timeout_s: float, step_began_s: Callable[[], float | None], rest_ratio: Callable[[], int]
) -> AsyncIterator[None]:
    """It counts its own ticks, so that time in which the node was stopped, or rested for others, does not count."""

    async def watch() -> None:
        step, worked_s = None, 0.0
        while worked_s < timeout_s:
            await asyncio.sleep(_TICK_S)
            before, step = step, step_began_s()
            worked_s = worked_s + _TICK_S / (1 + rest_ratio()) if step is not None and step == before else 0

    error = FatalError(f"a step has run for longer than the --step-timeout-s of {timeout_s:g} s")
    async with aborting_after(watch, error):
        yield
