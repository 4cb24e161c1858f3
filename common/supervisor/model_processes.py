"""The processes that a node runs for the roster's other models.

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
from common.rpc.desired_models import Entry, State
from common.rpc.protocol import GuestStatus, Role
from common.supervisor.lifecycle import GUEST_VARIABLE, LAUNCHER_VARIABLE, node_command, with_settings
from common.transfer import segments

log = logging.getLogger(__name__)

_MAX_RESTART_DELAY_S = 30
_STABLE_AFTER_S = 60
_MAX_ERROR_BYTES = 2000


class Guest(msgspec.Struct):
    entry: Entry
    port: int = 0
    pid: int | None = None
    lifeline: int = -1
    """The other end is its stdin. It ends when that closes, and writes there why it could not start."""
    error: str | None = None
    changed_at_s: float = 0
    restart_delay_s: float = 0


class Guests:
    def __init__(self, role: Role, settings: NodeSettings, environment: dict[str, str], running: list[Guest]) -> None:
        self.by_model = {guest.entry.model: guest for guest in running}
        self._role = role
        self._settings = settings
        self._environment = environment

    def statuses(self) -> list[GuestStatus]:
        return [GuestStatus(model, each.entry.stamp, each.port, each.error) for model, each in self.by_model.items()]

    def tend(self, wanted: dict[ModelId, Entry], draining: Collection[ModelId]) -> None:
        for model, entry in wanted.items():
            guest = self.by_model.setdefault(model, Guest(entry))
            if guest.pid is None and guest.entry.stamp != entry.stamp:  # another load, which starts afresh
                guest = self.by_model[model] = Guest(entry)
            guest.entry = entry
        for model, guest in list(self.by_model.items()):
            if self._reap(guest) and model in wanted:
                log.warning("%s: %s", model, guest.error)
            if model in wanted:
                is_due = time.monotonic() > guest.changed_at_s + guest.restart_delay_s
                has_failed_to_load = guest.error and guest.entry.state is State.LOADING
                if guest.pid is None and is_due and not has_failed_to_load:
                    self._start(guest)
            elif guest.pid is None:
                log.info("unloaded %s", model)
                del self.by_model[model]
            elif model not in draining:
                os.kill(guest.pid, signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        for guest in self.by_model.values():
            if guest.pid:
                os.kill(guest.pid, number)

    def _start(self, guest: Guest) -> None:
        entry, name = guest.entry, self._environment.get(LAUNCHER_VARIABLE, self._role)
        guest.port = reserve_port(self._settings.host)
        own = {"model": entry.source, "revision": entry.model.revision, "port": guest.port}
        values = dict(self._settings) | own | dict.fromkeys(("kv_port", "metrics_port", "registry")) | entry.settings
        environment = with_settings(self._environment, values) | {
            LAUNCHER_VARIABLE: f"{name} {entry.model}",
            GUEST_VARIABLE: msgspec.json.encode(entry.model).decode(),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command, as_stdin = node_command(self._role), (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
            guest.changed_at_s = time.monotonic()
            try:
                guest.pid = os.posix_spawn(command[0], command, environment, file_actions=[as_stdin])
            except (OSError, ValueError) as error:
                guest.error, guest.restart_delay_s = f"cannot start a process: {error}", _MAX_RESTART_DELAY_S
            else:
                ours.setblocking(False)
                guest.lifeline, guest.error = ours.detach(), None

    def _reap(self, guest: Guest) -> bool:
        pid, status = os.waitpid(guest.pid, os.WNOHANG) if guest.pid else (0, 0)
        if not pid:
            return False
        guest.error = f"its process ended with status {os.waitstatus_to_exitcode(status)}"
        with suppress(OSError):
            guest.error = os.read(guest.lifeline, _MAX_ERROR_BYTES).decode(errors="replace") or guest.error
        os.close(guest.lifeline)
        segments.sweep([pid])
        was_stable = time.monotonic() - guest.changed_at_s > _STABLE_AFTER_S
        guest.restart_delay_s = 0 if was_stable else min(_MAX_RESTART_DELAY_S, 2 * guest.restart_delay_s + 0.5)
        guest.pid, guest.changed_at_s = None, time.monotonic()
        return True
