"""A node's part in loading and unloading: it keeps the desired state, and starts and ends children to match."""

import asyncio
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
import psutil

from common.config.settings import NodeSettings
from common.identity import ModelId
from common.rpc.desired_models import DesiredModels, ModelEntry, ModelState
from common.rpc.protocol import Models, Role
from common.supervisor.lifecycle import HANDOVER_VARIABLE, announce_exec, triptych_command, with_settings
from common.supervisor.model_processes import ModelProcess, ModelProcesses

log = logging.getLogger(__name__)

_RECONCILE_PERIOD_S = 0.1


class _Handover(msgspec.Struct):
    desired: list[ModelEntry] = []
    children: list[ModelProcess] = []


class ModelSupervisor:
    def __init__(self, role: Role, settings: NodeSettings, on_change: Callable[[], None]) -> None:
        handover = _Handover()
        if descriptor := os.environ.pop(HANDOVER_VARIABLE, None):
            with os.fdopen(int(descriptor), "rb") as file:
                handover = msgspec.json.decode(file.read(), type=_Handover)
        self._environment = dict(os.environ)  # before an engine adds to it
        self.desired = DesiredModels()
        self.desired.merge(handover.desired)
        self.children = ModelProcesses(role, settings, self._environment, handover.children)
        self._role = role
        self._settings = settings
        self._on_change = on_change
        self._own: ModelId | None = None
        self._is_leaving = False
        self.has_heard = False
        """Whether a router has said which models the fleet should have."""
        self._held: dict[bytes, list[ModelId]] = {}
        self._gone_since_s: dict[ModelId, float] = {}

    @property
    def wanted(self) -> dict[ModelId, ModelEntry]:
        return {
            entry.model: entry
            for entry in self.desired.entries.values()
            if entry.state is not ModelState.GONE
            and not entry.base
            and (entry.has_tower or self._role is not Role.ENCODE)
        }

    def begin(self, own: ModelId | None) -> None:
        """Call this once it is known which model, if any, this very process serves."""
        self._own = own
        self._reconcile()

    def receive(self, peer: bytes, message: Models) -> None:
        self.desired.merge(message.desired)
        self.has_heard = True
        self._held[peer] = message.held

    def peer_lost(self, peer: bytes) -> None:
        self._held.pop(peer, None)

    def drain_children(self) -> None:
        self._is_leaving = True
        self.children.send_signal(signal.SIGTERM)

    def _reconcile(self) -> None:
        asyncio.get_running_loop().call_later(_RECONCILE_PERIOD_S, self._reconcile)
        if self._is_leaving:
            self.children.reconcile({}, draining=list(self.children.by_model))
        if self._is_leaving or not self.desired.entries:
            return
        wanted = self.wanted
        own = [self._own] if self._own and self.desired.get(self._own) else []
        now_s, since_s = time.monotonic(), self._gone_since_s
        gone = [model for model in (*own, *self.children.by_model) if model not in wanted]
        self._gone_since_s = {model: since_s.get(model, now_s) for model in gone}
        held = {model for models in self._held.values() for model in models}
        draining = [m for m in gone if m in held and now_s - self._gone_since_s[m] < self._settings.drain_timeout_s]
        self.children.reconcile({model: entry for model, entry in wanted.items() if model != self._own}, draining)
        if self._own in gone and not draining:  # after `execve` it would not know which models routers still use
            self._start_over_empty()
        self._on_change()

    def _start_over_empty(self) -> NoReturn:
        """Only a new program frees all that torch, CUDA and vLLM hold. It keeps the pid, port and children."""
        log.info("unloaded %s", self._own)
        children = list(self.children.by_model.values())
        kept = {child.pid for child in children}
        ranks = [each for each in psutil.Process().children() if each.pid not in kept]
        for rank in ranks:
            with suppress(psutil.Error):
                rank.terminate()
        psutil.wait_procs(ranks, timeout=1)
        handover = tempfile.TemporaryFile()  # noqa: SIM115
        handover.write(msgspec.json.encode(_Handover(self.desired.shared, children)))
        handover.seek(0)
        inherited = {handover.fileno(), *(child.pipe for child in children)}
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):
                os.set_inheritable(descriptor, descriptor <= 2 or descriptor in inherited)
        announce_exec()
        command, environment = triptych_command(self._role), with_settings(self._environment, dict(self._settings))
        os.execve(command[0], command, environment | {HANDOVER_VARIABLE: str(handover.fileno())})
