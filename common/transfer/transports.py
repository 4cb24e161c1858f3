"""What a process can transfer with, and which transport a pair of peers uses."""

import logging
from importlib.util import find_spec

import torch

from common.errors import StartupError
from common.release import require_extra
from common.rpc.address import is_loopback
from common.rpc.rooms import Capabilities, NixlHandle, Transport
from common.transfer.arena import memory_domain
from common.transfer.cuda_ipc import check_cuda_ipc, visible_gpus
from common.transfer.nixl_agent import NixlAgent, prepare_ucx, rdma_shortfall
from common.transfer.pages import Pages
from common.transfer.ucx import UcxPatch

log = logging.getLogger(__name__)


def choose_transport(ours: Transport, theirs: Transport, can_share: bool, have_nixl: bool = False) -> Transport:
    """Raises ValueError rather than override an operator's choice."""
    named = {ours, theirs} - {Transport.AUTO}
    if len(named) > 1:
        raise ValueError(f"one peer has --transport {ours} and the other {theirs}")
    if Transport.SHM in named and not can_share:
        raise ValueError("--transport shm is set, but the peers do not share memory. Use --transport auto")
    if Transport.NIXL in named and not have_nixl:
        raise ValueError("--transport nixl is set, but one peer has not started NIXL")
    return named.pop() if named else Transport.SHM if can_share else Transport.NIXL if have_nixl else Transport.TCP


class Transports:
    """`auto` starts NIXL only on a node that other hosts can reach: it pins the pools and opens ports."""

    def __init__(self, setting: Transport, host: str, device: torch.device) -> None:
        if device.type == "cuda" and setting in (Transport.AUTO, Transport.SHM):
            check_cuda_ipc()
        self.setting = setting
        self.nixl: NixlAgent | None = None
        self.used: set[Transport] = set()
        self.fallbacks: list[str] = []
        self.workarounds: list[str] = []
        self._handles: dict[Pages, NixlHandle] = {}
        self._gpus = visible_gpus() if device.type == "cuda" else []
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or this thread's copies would also make a context on GPU 0
        if setting is Transport.SHM and memory_domain() is None:
            raise StartupError("--transport shm needs Linux")
        if setting is Transport.NIXL:
            require_extra("--transport nixl", "nixl", "nixl")
        if setting is Transport.NIXL or (setting is Transport.AUTO and not is_loopback(host) and find_spec("nixl")):
            self._start_nixl(host)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.setting, memory_domain(), self._gpus, self.nixl is not None)

    def register(self, pool: Pages) -> NixlHandle | None:
        """Call this for every pool before the first transfer. A second call gives the same handle."""
        try:
            if self.nixl and pool not in self._handles:
                self._handles[pool] = self.nixl.register(pool)
            return self._handles[pool] if self.nixl else None
        except OSError as error:
            self._give_up_nixl(error)
            return None

    def note_used(self, transport: Transport) -> None:
        if transport not in self.used:
            self.used.add(transport)
            log.info("transferring over %s", transport)

    def note_fallback(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            log.warning("using %s", fallback)

    def note_ucx_patch(self, patch: UcxPatch) -> None:
        if patch.fallback:
            self.note_fallback(patch.fallback)
        if patch.workaround and patch.workaround not in self.workarounds:
            self.workarounds.append(patch.workaround)
            log.info("using %s", patch.workaround)

    def _start_nixl(self, host: str) -> None:
        prepare_ucx(is_loopback(host))
        try:
            self.nixl = NixlAgent()
        except OSError as error:
            self._give_up_nixl(error)
            return
        self.note_ucx_patch(self.nixl.ucx_patch)
        if shortfall := rdma_shortfall():
            self.note_fallback(shortfall)

    def _give_up_nixl(self, error: OSError) -> None:
        if self.setting is Transport.NIXL:
            raise StartupError(f"--transport nixl is set, but {error}") from error
        self.nixl = None
        self.note_fallback(f"tcp instead of nixl: {error}")
