"""The processes that a node runs for the fleet's other models.

A process for each model means that a load which crashes harms no other, and that an unload frees every byte.
"""

import logging
import os
import signal
import socket
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from common.config.settings import NodeSettings
from common.identity import ModelId
from common.rpc.address import reserve_port
from common.rpc.desired_models import ModelEntry, ModelState
from common.rpc.protocol import ModelProcessStatus, Role
from common.supervisor.lifecycle import CHILD_MODEL_VARIABLE, LAUNCHER_VARIABLE, node_command, with_settings
from common.transfer import segments

log = logging.getLogger(__name__)

_MAX_RESTART_DELAY_S = 30
_STABLE_AFTER_S = 60
_MAX_ERROR_BYTES = 2000


class ModelProcess(msgspec.Struct):
    entry: ModelEntry
    port: int = 0
    pid: int | None = None
    pipe: int = -1
    """The other end is its stdin. It ends when that closes, and writes there why it could not start."""
    error: str | None = None
    changed_at_s: float = 0
    restart_delay_s: float = 0


class ModelProcesses:
    def __init__(
        self, role: Role, settings: NodeSettings, environment: dict[str, str], running: list[ModelProcess]
    ) -> None:
        self.by_model = {child.entry.model: child for child in running}
        self._role = role
        self._settings = settings
        self._environment = environment

    def statuses(self) -> list[ModelProcessStatus]:
        return [
            ModelProcessStatus(model, each.entry.version, each.port, each.error)
            for model, each in self.by_model.items()
        ]

    def reconcile(self, wanted: dict[ModelId, ModelEntry], draining: Collection[ModelId]) -> None:
        for model, entry in wanted.items():
            child = self.by_model.setdefault(model, ModelProcess(entry))
            if child.pid is None and child.entry.version != entry.version:  # another load, which starts afresh
                child = self.by_model[model] = ModelProcess(entry)
            child.entry = entry
        for model, child in list(self.by_model.items()):
            if self._reap(child) and model in wanted:
                log.warning("%s: %s", model, child.error)
            if model in wanted:
                is_due = time.monotonic() > child.changed_at_s + child.restart_delay_s
                has_failed_to_load = child.error and child.entry.state is ModelState.LOADING
                if child.pid is None and is_due and not has_failed_to_load:
                    self._start(child)
            elif child.pid is None:
                log.info("unloaded %s", model)
                del self.by_model[model]
            elif model not in draining:
                os.kill(child.pid, signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        for child in self.by_model.values():
            if child.pid:
                os.kill(child.pid, number)

    def _start(self, child: ModelProcess) -> None:
        entry, name = child.entry, self._environment.get(LAUNCHER_VARIABLE, self._role)
        child.port = reserve_port(self._settings.host)
        own = {"model": entry.source, "revision": entry.model.revision, "port": child.port}
        values = dict(self._settings) | own | dict.fromkeys(("kv_port", "metrics_port", "registry")) | entry.settings
        environment = with_settings(self._environment, values) | {
            LAUNCHER_VARIABLE: f"{name} {entry.model}",
            CHILD_MODEL_VARIABLE: msgspec.json.encode(entry.model).decode(),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command, as_stdin = node_command(self._role), (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
            child.changed_at_s = time.monotonic()
            try:
                child.pid = os.posix_spawn(command[0], command, environment, file_actions=[as_stdin])
            except (OSError, ValueError) as error:
                child.error, child.restart_delay_s = f"cannot start a process: {error}", _MAX_RESTART_DELAY_S
            else:
                ours.setblocking(False)
                child.pipe, child.error = ours.detach(), None

    def _reap(self, child: ModelProcess) -> bool:
        pid, status = os.waitpid(child.pid, os.WNOHANG) if child.pid else (0, 0)
        if not pid:
            return False
        child.error = f"its process ended with status {os.waitstatus_to_exitcode(status)}"
        with suppress(OSError):
            child.error = os.read(child.pipe, _MAX_ERROR_BYTES).decode(errors="replace") or child.error
        os.close(child.pipe)
        segments.sweep([pid])
        was_stable = time.monotonic() - child.changed_at_s > _STABLE_AFTER_S
        child.restart_delay_s = 0 if was_stable else min(_MAX_RESTART_DELAY_S, 2 * child.restart_delay_s + 0.5)
        child.pid, child.changed_at_s = None, time.monotonic()
        return True
