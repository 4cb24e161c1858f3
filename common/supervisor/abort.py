"""Interrupts a block of work when a watch on it ends."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


@asynccontextmanager
async def aborting_after(watch: Callable[[], Awaitable[None]], error: Exception) -> AsyncIterator[None]:
    """Run `watch` beside the block. If it returns first, cancel the block and raise `error`."""

    async def abort() -> None:
        await watch()
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(abort())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not limit.expired():  # the block's own: a download's, say
            raise
        raise error from None
