"""Reads pages from a peer's pool with NIXL: by RDMA, or by whatever else UCX finds."""

import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.private_names import require_names
from common.rpc.rooms import WITHOUT_RDMA, NixlHandle
from common.transfer.pages import Pages, runs
from common.transfer.ucx import survive_dead_readers

# The progress thread sleeps until there is traffic. `nixl_agent` sets this to 0, which keeps a core busy for ever.
_PROGRESS_DELAY_US = 1_000_000


def prepare_ucx(is_loopback: bool) -> None:
    """Call this before NIXL is imported. UCX would listen on every interface."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if is_loopback:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


def calm_other_agents() -> None:
    """Give the agents that vLLM makes in this process a progress thread that sleeps, as ours has."""
    from nixl import nixlAgentConfig

    require_names("nixl", nixlAgentConfig, "pthrDelay")
    setting = nixlAgentConfig.pthrDelay
    nixlAgentConfig.pthrDelay = property(
        setting.fget, lambda config, delay_us: setting.fset(config, delay_us or _PROGRESS_DELAY_US)
    )


def rdma_shortfall() -> str | None:
    if not any(Path("/dev/infiniband").glob("uverbs*")):
        return f"{WITHOUT_RDMA}: /dev/infiniband has no device"
    if os.environ.get("UCX_NET_DEVICES") == "lo":
        return f"{WITHOUT_RDMA}: it is confined to loopback"
    return None


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no common base
        raise OSError(f"NIXL failed: {error}") from error


class NixlAgent:
    """Belongs to one thread. All methods raise OSError."""

    def __init__(self) -> None:
        with _as_os_error():
            import nixl

        self._nixl: Any = nixl
        require_names("nixl", nixl, "nixlAgent", "nixlAgentConfig")
        require_names("nixl", self._nixl.nixlAgentConfig, "useProgThread", "pthrDelay")
        self.ucx_patch = survive_dead_readers()
        with _as_os_error():
            config = self._nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _PROGRESS_DELAY_US
            self._agent = self._nixl.nixlAgent(f"triptych-{secrets.token_hex(8)}", config)
            self._agent.createBackend("UCX", {})
        self._peers: dict[bytes, bytes] = {}
        self._users: Counter[bytes] = Counter()

    def register(self, pool: Pages) -> NixlHandle:
        """Once for each pool. A peer that has the handle can read all pools that were registered until then."""
        gpu = pool.data.device.index
        with _as_os_error():
            region = (pool.data.data_ptr(), pool.count * pool.page_bytes, gpu or 0, "")
            self._agent.registerMem(self._nixl.nixlRegDList(self._kind(gpu), [region]))
            return NixlHandle(self._agent.getLocalMD(), pool.data.data_ptr(), gpu)

    def connect(self, handle: NixlHandle) -> None:
        if handle.agent not in self._peers:
            with _as_os_error():
                self._peers[handle.agent] = self._agent.loadRemoteMD(handle.agent)
        self._users[handle.agent] += 1

    def disconnect(self, handle: NixlHandle) -> None:
        """A peer is forgotten only after its last read has ended, or that read could never report its end."""
        self._users[handle.agent] -= 1
        if not self._users[handle.agent]:
            del self._users[handle.agent]
            with suppress(OSError), _as_os_error():  # NIXL forgets a dead peer by itself
                self._agent.invalidateRemoteMD(self._peers.pop(handle.agent))

    def read(self, handle: NixlHandle, sources: list[int], pool: Pages, targets: list[int]) -> "_Read":
        """One request for all these pages, with a descriptor for each stretch of them."""
        stretches, size = list(runs(sources, targets)), pool.page_bytes

        def descriptors(address: int, gpu: int | None, pages: list[int]) -> Any:
            table = [(address + pages[index] * size, count * size, gpu or 0) for index, count in stretches]
            return self._nixl.nixlXferDList(self._kind(gpu), np.array(table, np.uint64))

        with _as_os_error():
            local = descriptors(pool.data.data_ptr(), pool.data.device.index, targets)
            remote = descriptors(handle.address, handle.gpu, sources)
            request = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, self._peers[handle.agent])
        self.connect(handle)
        read = _Read(self._agent, request, self._nixl.NIXL_SUCCESS, partial(self.disconnect, handle))
        read.post()
        return read

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG


class _Read:
    def __init__(self, agent: Any, request: int, success: object, on_end: Callable[[], None]) -> None:
        self._agent, self._request, self._success, self._on_end = agent, request, success, on_end

    def post(self) -> None:
        self._ask(self._agent.postXferReq)

    def is_done(self) -> bool:
        is_done = self._ask(self._agent.getXferStatus) == self._success
        if is_done:
            self._end()
        return is_done

    def _ask(self, call: Callable[[int], object]) -> object:
        try:
            with _as_os_error():
                return call(self._request)
        except OSError:
            self._end()
            raise

    def _end(self) -> None:
        with suppress(OSError), _as_os_error():
            self._agent.releaseXferReq(self._request)
        self._on_end()
