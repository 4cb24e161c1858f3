"""The LoRA adapters that a node's ranks hold. Each is loaded at its first use, so a node that joins needs no list."""

import asyncio
from collections.abc import Callable, Container
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from common.config.lora import copy_adapter
from common.engine.interface import EngineHost
from common.errors import StartupError
from common.identity import Adapter

if TYPE_CHECKING:
    from common.engine.vllm.core import VllmCore


class AdapterCache:
    def __init__(self, core: "VllmCore", host: EngineHost, command: Callable[[Callable[[], None]], None]) -> None:
        self._core, self._host, self._command = core, host, command
        self._loads: dict[str, tuple[int, asyncio.Task[str | None]]] = {}  # by digest, the longest unused first
        self._ids = count(1)

    def load(self, adapter: Adapter) -> "asyncio.Task[str | None]":
        """The result is why it could not be loaded."""
        if (known := self._loads.pop(adapter.digest, None)) is None:
            id_ = next(self._ids)
            known = id_, asyncio.create_task(self._load(adapter, id_))
        self._loads[adapter.digest] = known
        return known[1]

    def id_of(self, adapter: Adapter) -> int:
        """vLLM's number for it."""
        return self._loads[adapter.digest][0]

    def trim(self, in_use: Container[str]) -> None:
        """Of those that no request uses, the latest stay."""
        idle = [digest for digest, (_, load) in self._loads.items() if load.done() and digest not in in_use]
        for digest in idle[: -self._core.kept_adapters]:
            self._command(partial(self._core.remove_adapter, self._loads.pop(digest)[0]))

    async def _load(self, adapter: Adapter, id_: int) -> str | None:
        try:
            with TemporaryDirectory(prefix="triptych-") as folder:
                await asyncio.to_thread(copy_adapter, adapter, Path(folder))
                failure = await self._host.on_compute_thread(partial(self._core.add_adapter, id_, folder))
        except (StartupError, OSError) as error:
            failure = str(error)
        if failure:
            del self._loads[adapter.digest]  # so that the next request tries again
        self._host.changed()
        return failure
