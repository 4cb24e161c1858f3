"""What every node with a model shares: attempts, transfers, and the loop of plan, run and apply.

All state belongs to the event loop. Only loading and whatever computes or waits for the device go to the compute
thread, so heartbeats, cancels and transfers carry on during a long step.
"""

import asyncio
import gc
import logging
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import msgspec

from common.config.checkpoint import Checkpoint, fetch_as, fetch_checkpoint
from common.config.resources import affinity, release_freed_memory, usable_cores
from common.config.settings import NodeSettings
from common.device.compute import Compute, prepare_compute_thread
from common.device.memory import explaining_out_of_memory
from common.errors import TooLargeError, without_values
from common.identity import ModelId
from common.kernels.native import Kernels
from common.models.weights import Weights
from common.node.base import BaseNode
from common.node.device_share import DeviceShare, Urgency
from common.node.servable import check_servable
from common.node.timing import RequestTimer
from common.node.traffic_board import TrafficBoard
from common.node.watchdog import watching_steps
from common.rpc import protocol
from common.rpc.address import Address
from common.rpc.protocol import AttemptMessage, Emitted, FailureKind, HostedModel, Load, Message, Role, SchedulerStats
from common.rpc.rooms import Fail, RoomMessage
from common.scheduling.step_profile import StepProfiler
from common.supervisor.fit import aborting_on_low_memory, check_fit
from common.supervisor.lifecycle import CHILD_MODEL_VARIABLE, send_heartbeats
from common.telemetry.startup import StartupTimer
from common.transfer.inbox import Inbox
from common.transfer.outbox import Delivery, Outbox
from common.transfer.pages import Pages
from common.transfer.transports import Transports

log = logging.getLogger(__name__)
T = TypeVar("T")

_RESET_AFTER_IDLE_S = 1
_HANDOFF_SMOOTHING, _LONGEST_HANDOFF_S = 0.2, 1  # a longer one has waited for a frozen peer
_RECALIBRATED_AFTER_S = 1, 4, 16  # and up to twice that, so that the nodes of a host take turns
_LONGEST_RECALIBRATION_S = 4  # a request would have to wait for it


class OverloadedError(Exception):
    """The node's queue is full."""


class NodeServer(BaseNode, ABC):
    transports: Transports
    inbox: Inbox
    salt: bytes
    """What KV depends on besides its prompt."""
    kv_format: str | None = None
    hands_over_kv = True
    takes_adapters = False
    max_tokens: int | None = None
    """The longest sequence that this node can hold, if it holds any."""
    sharing_kernels: Kernels | None = None
    """If they follow the node's share of the cores inside a step. Else it changes only between steps."""

    def __init__(self, role: Role, settings: NodeSettings, assignment: protocol.Assignment | None = None) -> None:
        super().__init__(role, settings, assignment)
        self.counters: Counter[str] = Counter()
        self.profiler = StepProfiler()
        self.handoff_s = 0.0
        self.share = DeviceShare(self._listener.send)
        self.timer = RequestTimer(self.metrics, self.reply)
        self._board = TrafficBoard()
        self._outbox: Outbox | None = None
        self._model: HostedModel | None = None
        self._compute: Compute | None = None
        self._owners: dict[int, bytes] = {}
        self._must_calibrate, self._calibration_s = False, 0.0
        self._last_step_s, self._rested_s, self._is_share_due = (0.0, 0.0), 0.0, False
        self._affinity, self._phase = "", "fetching the model"
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "compute", prepare_compute_thread, (settings.threads, settings.nice))

    @abstractmethod
    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        """Load the model."""

    @abstractmethod
    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        """Take a router's message. An exception fails its attempt alone."""

    @abstractmethod
    def drop(self, attempt: int, reason: str) -> None:
        """Give up all that the attempt holds, if anything."""

    @abstractmethod
    async def step(self) -> bool:
        """Plan, run and apply one step. False if there was nothing to do."""

    @abstractmethod
    def urgency(self) -> Urgency | None:
        """Of what it could compute now."""

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def stats(self) -> SchedulerStats: ...

    def calibrate(self) -> None:
        """Time some steps for `profiler`, on the compute thread. Requests may be admitted meanwhile."""

    async def serve(self) -> None:
        startup = StartupTimer()
        child = msgspec.json.decode(os.environ.get(CHILD_MODEL_VARIABLE, "null"), type=ModelId | None)
        async with aborting_on_low_memory() if child else nullcontext():
            with explaining_out_of_memory():
                await self._load(child, startup)
        gc.freeze()  # or a full collection walks all of torch and transformers between two tokens
        address = Address(self._settings.host, self._settings.port)
        log.info("ready on %s: %s, after %s", address, self._compute, startup)
        loop = asyncio.get_running_loop()
        for delay_s in _RECALIBRATED_AFTER_S:
            loop.call_later(delay_s * (1 + secrets.randbits(8) / 256), self._ask_for_calibration)
        send_heartbeats()
        began_s, rest_ratio = (lambda: self.metrics.step_began_s), (lambda: self.share.rest_ratio)
        async with watching_steps(self._settings.step_timeout_s, began_s, rest_ratio):
            while True:
                await self._turn()

    async def _turn(self) -> None:
        self._changed.clear()
        if self._must_calibrate:
            await self._calibrate_again()
        self._publisher.publish_soon()
        self._update_share()
        if (rest_s := max(self.share.pause_s, self._rest_s())) > 0:
            self.share.has_paused = self.share.pause_s > 0
            await self._idle(rest_s)
            return
        self.metrics.step_began_s = time.monotonic()
        self.share.take_ceded_s(self.metrics.step_began_s)
        has_worked, self.metrics.step_began_s = await self.step(), None
        self.share.has_paused = False
        if not has_worked:
            self._update_share()
            await self._idle()

    def note_step(self, profiler: StepProfiler, size: int, started_s: float, context: float = 0) -> None:
        ended_s = time.monotonic()
        self._last_step_s = started_s, ended_s
        self.metrics.step.observe(ended_s - started_s)
        if not (self.sharing_kernels and self._rested_s >= started_s):
            ceded_s = min(self.share.take_ceded_s(ended_s), ended_s - started_s)
            profiler.record(size, ended_s - started_s, ceded_s, context)

    def _update_share(self) -> None:
        self._is_share_due = False
        was_resting = bool(self.share.rest_ratio)
        self.share.update(self.urgency() if self.share.is_shared else None, self._last_step_s, time.monotonic())
        if was_resting or self.share.rest_ratio:
            self._rested_s = time.monotonic()
        if self.sharing_kernels:
            self.sharing_kernels.share_cores(self.share.threads, self.share.rest_ratio)

    def _rest_s(self) -> float:
        started_s, ended_s = self._last_step_s
        return 0 if self.sharing_kernels else ended_s + self.share.rest_ratio * (ended_s - started_s) - time.monotonic()

    async def _load(self, child: ModelId | None, startup: StartupTimer) -> None:
        settings = self._settings
        fetch = partial(fetch_as, child) if child else fetch_checkpoint
        checkpoint = await self.on_compute_thread(lambda: fetch(settings, weights=True, check=self.check))
        startup.end_phase("fetching and checking")
        if not child:
            self._supervisor.begin(checkpoint.id)
        self._begin_phase("preparing kernels")
        weights = await self.on_compute_thread(lambda: Weights(checkpoint, settings.load_format))
        self._compute = compute = await self.on_compute_thread(lambda: self.choose_compute(checkpoint))
        startup.end_phase("kernels")
        for fallback in compute.fallbacks:
            log.warning("using %s", fallback)
        if compute.device.type == "cpu":
            self.share.cores, self._affinity = usable_cores(), affinity()
            self.share.most_threads = settings.threads or self.share.cores
        if child and compute.device.type == "cpu":  # a GPU refuses what it cannot hold
            check_fit(settings, checkpoint)
        self.transports = self.open_transports(compute)
        self.inbox = Inbox(self.transports, settings.peer_policy)
        self.salt = msgspec.msgpack.encode((checkpoint.id, compute.precision, weights.digest))
        self._begin_phase("loading weights")
        await self.start(checkpoint, weights, compute)
        release_freed_memory()
        startup.end_phase("weights")
        self._begin_phase("timing steps")
        await self._calibrate()
        startup.end_phase("calibration")
        variant = f"{compute.precision} {weights.digest}"
        self._model = HostedModel(
            checkpoint.id, variant, self.max_tokens, self.kv_format, self.hands_over_kv, self.takes_adapters
        )

    def _begin_phase(self, phase: str) -> None:
        self._phase = phase
        self._publisher.publish_soon()

    def _ask_for_calibration(self) -> None:
        """The first ran while the host's other nodes were loading, and could have every deadline refused."""
        self._must_calibrate = True
        self._changed.set()

    async def _calibrate_again(self) -> None:
        self._must_calibrate = False
        if not self._owners and not self.counters["steps"] and self._calibration_s < _LONGEST_RECALIBRATION_S:
            await self._calibrate()

    async def _calibrate(self) -> None:
        started_s = time.monotonic()
        await self.on_compute_thread(self.calibrate)
        self._calibration_s = time.monotonic() - started_s
        self.reset_profiles()

    def reset_profiles(self) -> None:
        self.profiler.reset_to_best()
        self._publisher.publish_soon()

    async def _idle(self, at_most_s: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        timers = [loop.call_later(_RESET_AFTER_IDLE_S, self.reset_profiles)]
        if at_most_s:
            timers.append(loop.call_later(at_most_s, self._changed.set))
        await self._changed.wait()
        for timer in timers:
            timer.cancel()

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises StartupError. The weights may not be there yet."""
        check_servable(self._settings, checkpoint)

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.choose(self._settings, checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        return Transports(self._settings.transport, self._settings.host, compute.device)

    async def on_compute_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def open_outbox(
        self,
        pool: Pages | None,
        on_closed: Callable[[int, str | None], None],
        on_delivered: Callable[[int, Delivery], None],
    ) -> Outbox:
        self._outbox = Outbox(pool, self.transports, self._listener.send, on_closed, on_delivered)
        return self._outbox

    def delivered(self, attempt: int | None, delivery: Delivery) -> None:
        self.counters["handoffs"] += 1
        took_s = time.monotonic() - delivery.last_part_s
        self.handoff_s += _HANDOFF_SMOOTHING * (min(took_s, _LONGEST_HANDOFF_S) - self.handoff_s)
        self.timer.delivered(attempt, delivery)

    def changed(self) -> None:
        """Say that there may be work to plan and a status to publish."""
        self._changed.set()
        self._publisher.publish_soon()
        if self.metrics.step_began_s is not None and not self._is_share_due:  # else the next turn sees to it
            self._is_share_due = True
            asyncio.get_running_loop().call_soon(self._update_share)

    def reply(self, message: AttemptMessage) -> None:
        if owner := self._owners.get(message.attempt):
            self._listener.send(owner, message)

    def emit(self, tokens: list[Emitted]) -> None:
        """Send a step's tokens, in one message for each router."""
        by_owner: dict[bytes, list[Emitted]] = defaultdict(list)
        for token in tokens:
            if owner := self._owners.get(token[0]):
                by_owner[owner].append(token)
        for owner, owned in by_owner.items():
            self._listener.send(owner, protocol.Tokens(owned))

    def preempt(self, attempt: int) -> None:
        self.reply(protocol.Preempted(attempt))
        self.end(attempt, protocol.PREEMPTED)

    def room_failed(self, attempt: int, what: str, failure: str, room: int | None = None) -> None:
        """If the peer has preempted the attempt, our word may reach the router before its own."""
        if failure == protocol.PREEMPTED:
            self.preempt(attempt)
        else:
            self.fail(attempt, FailureKind.TRANSFER, f"{what}: {failure}", room)

    def fail(self, attempt: int, kind: FailureKind, reason: str, room: int | None = None) -> None:
        self.reply(protocol.Failed(attempt, kind, reason, room))
        self.timer.fail(attempt, kind)
        self.end(attempt, reason)

    def _receive(self, peer: bytes, message: Message, frames: list[memoryview]) -> None:
        if isinstance(message, protocol.Offered):  # it must not end an idle spell
            self._listener.send(peer, self._board.post(peer, message, time.monotonic()))
            return
        if isinstance(message, protocol.Neighbours):
            self.share.receive(peer, message)
        elif isinstance(message, RoomMessage):
            if self._outbox:
                self._outbox.receive(peer, message)
            else:
                self._listener.send(peer, Fail(message.room, "this node has no rooms"))
        elif isinstance(message, AttemptMessage):
            self._receive_for_attempt(peer, message, frames)
        else:
            super()._receive(peer, message, frames)
        self.changed()

    def _receive_for_attempt(self, peer: bytes, message: AttemptMessage, frames: list[memoryview]) -> None:
        if isinstance(message, protocol.Work):
            self._owners.setdefault(message.attempt, peer)
            self.timer.arrive(message)
        if self._owners.get(message.attempt) != peer:
            return  # the attempt has ended here
        if isinstance(message, protocol.Start):
            self.timer.requeue(message.attempt)
        try:
            if isinstance(message, protocol.Cancel):
                self.end(message.attempt, "the request ended")
            elif isinstance(message, protocol.Work) and (not self._model or message.model != self._model.id):
                raise ValueError(f"this node does not serve {message.model}")
            else:
                self.handle(message, frames)
        except ValueError as error:
            self.fail(message.attempt, FailureKind.INVALID, str(error))
        except TooLargeError as error:
            self.fail(message.attempt, FailureKind.TOO_LARGE, str(error))
        except OverloadedError:
            self.fail(message.attempt, FailureKind.OVERLOADED, "its queue is full")
        except Exception as error:
            log.error("could not handle %s: %s", type(message).__name__, without_values(error))
            self.fail(message.attempt, FailureKind.INTERNAL, repr(error))

    def _peer_lost(self, peer: bytes) -> None:
        super()._peer_lost(peer)
        self.share.peer_lost(peer)
        for attempt in [attempt for attempt, owner in self._owners.items() if owner == peer]:
            self.end(attempt, "its router was lost")
        if self._outbox:
            self._outbox.peer_lost(peer)
        self.changed()

    def end(self, attempt: int, reason: str) -> None:
        """Drop the attempt, and say no more about it."""
        self.timer.leave(attempt)
        if self._owners.pop(attempt, None) and self._model:
            self.drop(attempt, reason)
            self.changed()

    def _status(self) -> protocol.Status:
        status, compute = super()._status(), self._compute
        if not self._model or not compute:
            return msgspec.structs.replace(status, state=self._state("loading"), phase=self._phase)
        rooms = len(self.inbox) + (len(self._outbox.rooms) if self._outbox else 0)
        return msgspec.structs.replace(
            status,
            state=self._state("ready"),
            device=str(compute.device),
            affinity=self._affinity,
            kernels=compute.kernels_name,
            fallbacks=compute.fallbacks + self.transports.fallbacks,
            workarounds=self.transports.workarounds,
            models=[self._model],
            transports=sorted(self.transports.used),
            load=msgspec.structs.replace(self.load(), rooms=rooms),
            counters=dict(self.counters),
            stats=self.stats(),
        )
