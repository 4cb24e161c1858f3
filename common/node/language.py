"""A language node: one engine, and a handler for each of its duties. A worker has both."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from msgspec.structs import replace

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.engine.interface import Engine, EngineConfig, Report, Request, Step, StepLimits
from common.models.weights import Weights
from common.node.device_share import Urgency
from common.node.server import NodeServer, OverloadedError
from common.rpc.protocol import (
    NO_ADAPTERS,
    AdapterLoaded,
    Admitted,
    Assignment,
    AttemptMessage,
    Emitted,
    FailureKind,
    Generation,
    Load,
    LoadAdapter,
    Role,
    SchedulerStats,
    Stage,
    Work,
)
from common.scheduling import crossed_handoffs
from common.scheduling.duty import Duty
from common.scheduling.quota import Quota
from common.scheduling.sampling_params import Logprobs
from common.scheduling.step_profile import StepProfiler, prefill_budget_tokens
from common.scheduling.tenant import Priority, by_priority
from common.transfer.transports import Transports


class DutyHandler(ABC):
    """One duty's part of the protocol. It is made once the engine has started."""

    messages: ClassVar[tuple[type[AttemptMessage], ...]]

    def __init__(self, node: "LanguageServer") -> None:
        self.node = node
        self.engine = node.engine

    @abstractmethod
    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        """Take one of `messages`. An exception fails its attempt alone."""

    @abstractmethod
    def apply(self, report: Report) -> None:
        """Act on the news of its own requests."""

    @abstractmethod
    def drop(self, attempt: int, reason: str) -> None:
        """Leave the attempt's rooms, if it has any. The engine frees its memory only afterwards."""


class LanguageServer(NodeServer):
    def __init__(
        self,
        role: Role,
        engine: type[Engine],
        config: EngineConfig,
        handlers: Iterable[type[DutyHandler]],
        assignment: Assignment | None = None,
    ) -> None:
        super().__init__(role, config.settings, assignment)
        self.engine = engine(config, self)
        self.prompt_profiler = StepProfiler()
        """Of steps that have prompt tokens in them, by all their tokens."""
        self._handler_types = handlers
        self._requests: dict[int, Request] = {}
        self._waiting: set[int] = set()
        self._waiting_quota = Quota()
        self._handing_over: set[int] = set()

    def check(self, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        self.engine.check(checkpoint)

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return self.engine.choose_compute(checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        return self.engine.open_transports(compute)

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        await self.engine.start(checkpoint, weights, compute)
        self.max_tokens, self.kv_format = self.engine.max_tokens, self.engine.kv_format
        self.hands_over_kv, self.takes_adapters = self.engine.hands_over_kv, self.engine.takes_adapters
        if weight_bytes := checkpoint.step_parameters * (1 if compute.int8 else compute.dtype.itemsize):
            self.profiler.meter.kv_token_share = self.engine.kv_token_bytes / weight_bytes
        self._is_on_cpu = compute.device.type == "cpu"
        self._handlers = [handler(self) for handler in self._handler_types]

    def calibrate(self) -> None:
        for profiler in (self.profiler, self.prompt_profiler):
            profiler.meter.clear()  # an earlier calibration ran while the host's other nodes were loading
        self.engine.calibrate(self.profiler, self.prompt_profiler)

    def reset_profiles(self) -> None:
        self.prompt_profiler.reset_to_best()
        super().reset_profiles()

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if isinstance(message, Work) and message.adapter:
            if not self.takes_adapters:
                raise ValueError(NO_ADAPTERS)
            if isinstance(message, LoadAdapter):
                self.engine.load_adapter(message.adapter).add_done_callback(partial(self._adapter_loaded, message))
                return
        handler = next((each for each in self._handlers if isinstance(message, each.messages)), None)
        if handler is None or (isinstance(message, Generation) and message.attempt in self._requests):
            raise ValueError(f"a {self.role} node did not expect {type(message).__name__}")
        if isinstance(message, Generation):
            if message.may_be_refused and not self._waiting_quota.has_room(message.tenant, self._settings.max_waiting):
                raise OverloadedError
            message.check(self.engine.vocabulary, self.engine.max_tokens)
        handler.handle(message, frames)

    def add(self, request: Request) -> None:
        """It counts against `--max-waiting` until it holds memory."""
        self._requests[request.work.attempt] = request
        self._waiting.add(request.work.attempt)
        self._waiting_quota.take(request.work.tenant)
        self.engine.add(request)
        if self.role is Role.WORKER and request.sequence.duty is Duty.DECODE:
            self._watch_incoming(request.work.attempt)

    def _watch_incoming(self, attempt: int) -> None:
        def check() -> None:
            if attempt in self._waiting:
                outgoing = [self._requests[each].sequence for each in sorted(self._handing_over)]
                admitted = [each.sequence for key, each in self._requests.items() if key not in self._waiting]
                victims = crossed_handoffs.in_the_way(self._requests[attempt].sequence, outgoing, admitted)
                self.report(Report(preempted=[each.attempt for each in victims]))
                self._watch_incoming(attempt)

        if attempt in self._waiting:
            asyncio.get_running_loop().call_later(crossed_handoffs.PATIENCE_S, check)

    def append(self, request: Request, token: int) -> int:
        """Go on from a token, or end with it. Returns its index in the output."""
        work, sequence = request.work, request.sequence
        index = len(sequence.tokens) - work.prompt_tokens
        if sequence.duty.decodes:
            sequence.tokens.append(token)
            is_done = work.sampling.finish_reason(token, index + 1) is not None
        else:
            is_done = request.kv_room is None  # else it ends when its room closes
            self._handing_over.add(work.attempt)
        if is_done:
            self.drop(work.attempt, "the request ended")
        return index

    def drop(self, attempt: int, reason: str) -> None:
        for handler in self._handlers:
            handler.drop(attempt, reason)
        if request := self._requests.pop(attempt, None):
            self._stop_waiting(request)
            self._handing_over.discard(attempt)
            self.engine.remove(request)

    async def step(self) -> bool:
        budget = prefill_budget_tokens(self.prompt_profiler.profile, self.share.threads / self.share.most_threads)
        if self.share.has_paused:  # or one gap would hold both the pause and a prompt's chunk
            budget = 1
        return await self.engine.step(StepLimits(budget, self.share.threads))

    def urgency(self) -> Urgency | None:
        busy = [sequence for sequence in self.engine.active() if sequence.is_streaming or sequence.computable]
        if not busy:
            return None
        is_streaming = any(each.is_streaming and each.priority is not Priority.BACKGROUND for each in busy)
        may_pause = self._is_on_cpu and all(
            each.is_streaming and not self._requests[each.attempt].work.has_deadline for each in busy
        )
        return Urgency(max(sequence.priority for sequence in busy), is_streaming, may_pause and is_streaming)

    def report(self, report: Report) -> None:
        for attempt in {*report.needed, *report.admitted} & self._requests.keys():
            self._stop_waiting(self._requests[attempt])
        for attempt, cached_tokens in report.admitted.items():
            if request := self._requests.get(attempt):
                self._admitted(request, cached_tokens)
        self.counters.update(report.counts)
        if report.step:
            self._record(report.step)
        for attempt, (kind, reason) in report.failed.items():
            if attempt in self._requests:
                self.fail(attempt, kind, reason)
        for handler in self._handlers:
            handler.apply(report)
        self._emit(report.tokens)
        for attempt in report.preempted:
            if attempt in self._requests:
                self.counters["preemptions"] += 1
                self.preempt(attempt)

    def load(self) -> Load:
        return replace(self.engine.load(), running=len(self._requests) - len(self._waiting), waiting=len(self._waiting))

    def stats(self) -> SchedulerStats:
        sequences = [request.sequence for request in self._requests.values()]
        prompts = (
            (each.priority, each.initial_length if each.attempt in self._waiting else each.computable)
            for each in sequences
            if each.duty.prefills
        )
        return SchedulerStats(
            profile=self.profiler.profile,
            backlog=by_priority((each.priority, 1) for each in sequences if each.duty.decodes),
            streams=sum(each.is_streaming and each.priority is not Priority.BACKGROUND for each in sequences),
            max_batch=self.engine.config.max_batch,
            kv_tokens=self.engine.kv_tokens,
            handoff_s=self.handoff_s,
            prompt_profile=self.prompt_profiler.profile,
            prompt_backlog=by_priority(prompts),
            cost=self.profiler.meter.cost,
            prompt_cost=self.prompt_profiler.meter.cost,
        )

    def _adapter_loaded(self, message: LoadAdapter, load: "asyncio.Future[str | None]") -> None:
        if failure := load.result():
            self.fail(message.attempt, FailureKind.INVALID, failure)
        else:
            self.reply(AdapterLoaded(message.attempt))

    def _admitted(self, request: Request, cached_tokens: int) -> None:
        if request.sequence.duty.prefills:
            self.counters["tokens_cached"] += cached_tokens
            if cached_tokens:
                self.timer.found_cached(request.work.attempt, tokens=cached_tokens)
            self.reply(Admitted(request.work.attempt, cached_tokens))

    def _stop_waiting(self, request: Request) -> None:
        if request.work.attempt in self._waiting:
            self._waiting.remove(request.work.attempt)
            self._waiting_quota.give_back(request.work.tenant)

    def _record(self, step: Step) -> None:
        self.counters.update(steps=1, tokens_computed=step.tokens)
        if step.prompts:
            self.note_step(self.prompt_profiler, step.tokens, step.started_s)
        else:
            lengths = [len(request.sequence.tokens) for request in map(self._requests.get, step.streams) if request]
            self.note_step(self.profiler, step.tokens, step.started_s, sum(lengths) / max(1, len(lengths)))
        for attempt, tokens in step.prompts.items():
            self.timer.step(attempt, step.started_s, Stage.PREFILL, tokens=tokens)
        self.timer.decode_step(step.streams, step.started_s)

    def _emit(self, tokens: list[tuple[int, int, Logprobs | None]]) -> None:
        emitted: list[Emitted] = []
        for attempt, token, logprobs in tokens:
            if request := self._requests.get(attempt):
                emitted.append((attempt, self.append(request, token), token, logprobs))
        self.emit(emitted)
