"""A node's part in loading and unloading: it keeps the roster, and makes its processes match it."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec
import psutil

from common.config.settings import NodeSettings
from common.identity import ModelId
from common.rpc.desired_models import Entry, Roster, State
from common.rpc.protocol import Models, Role
from common.supervisor.lifecycle import HANDOVER_VARIABLE, node_command, with_settings
from common.supervisor.model_processes import Guest, Guests

log = logging.getLogger(__name__)

_TEND_PERIOD_S = 0.1


class _Handover(msgspec.Struct):
    roster: list[Entry] = []
    guests: list[Guest] = []


class Host:
    def __init__(self, role: Role, settings: NodeSettings, on_change: Callable[[], None]) -> None:
        handover = msgspec.json.decode(os.environ.pop(HANDOVER_VARIABLE, "{}"), type=_Handover)
        self._environment = dict(os.environ)  # before an engine adds to it
        self.roster = Roster()
        self.roster.merge(handover.roster)
        self.guests = Guests(role, settings, self._environment, handover.guests)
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
    def wanted(self) -> dict[ModelId, Entry]:
        return {
            entry.model: entry
            for entry in self.roster.entries.values()
            if entry.state is not State.GONE and (entry.has_tower or self._role is not Role.ENCODE)
        }

    def begin(self, own: ModelId | None) -> None:
        """Call this once it is known which model, if any, this very process serves."""
        self._own = own
        self._tend()

    def receive(self, peer: bytes, message: Models) -> None:
        self.roster.merge(message.roster)
        self.has_heard = True
        self._held[peer] = message.held

    def peer_lost(self, peer: bytes) -> None:
        self._held.pop(peer, None)

    def dismiss_guests(self) -> None:
        self._is_leaving = True
        self.guests.send_signal(signal.SIGTERM)

    def _tend(self) -> None:
        asyncio.get_running_loop().call_later(_TEND_PERIOD_S, self._tend)
        if self._is_leaving:
            self.guests.tend({}, draining=list(self.guests.by_model))
        if self._is_leaving or not self.roster.entries:
            return
        wanted = self.wanted
        own = [self._own] if self._own and self.roster.get(self._own) else []
        now_s, since_s = time.monotonic(), self._gone_since_s
        gone = [model for model in (*own, *self.guests.by_model) if model not in wanted]
        self._gone_since_s = {model: since_s.get(model, now_s) for model in gone}
        held = {model for models in self._held.values() for model in models}
        draining = [m for m in gone if m in held and now_s - self._gone_since_s[m] < self._settings.drain_timeout_s]
        self.guests.tend({model: entry for model, entry in wanted.items() if model != self._own}, draining)
        if self._own in gone and not draining:  # the next program would not know who holds what
            self._start_over_empty()
        self._on_change()

    def _start_over_empty(self) -> NoReturn:
        """Only a new program frees all that torch, CUDA and vLLM hold. It keeps the pid, the port and the guests."""
        log.info("unloaded %s", self._own)
        guests = list(self.guests.by_model.values())
        ranks = [child for child in psutil.Process().children() if child.pid not in {guest.pid for guest in guests}]
        for rank in ranks:
            with suppress(psutil.Error):
                rank.terminate()
        psutil.wait_procs(ranks, timeout=1)
        lifelines = {guest.lifeline for guest in guests if guest.pid}
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):
                os.set_inheritable(descriptor, descriptor <= 2 or descriptor in lifelines)
        handover = msgspec.json.encode(_Handover(self.roster.shared, guests)).decode()
        command, environment = node_command(self._role), with_settings(self._environment, dict(self._settings))
        os.execve(command[0], command, environment | {HANDOVER_VARIABLE: handover})
