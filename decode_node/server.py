"""The decode node's I/O: KV in, tokens out."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec
import torch

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import exit_if_faulted
from common.engine.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.span import Span
from common.models.weights import Weights
from common.node.server import OverloadedError
from common.rpc.protocol import AttemptMessage, Decode, Decoding, FailureKind, Load, LocalPrefill, Role, Start
from common.rpc.rooms import Ticket
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from common.scheduling.prefix import BlockKeys
from common.scheduling.step_profile import CALIBRATED_PROMPT_TOKENS, prefill_budget_tokens, seconds
from decode_node.base import DecodeNode
from decode_node.scheduler import DecodeScheduler, Sequence
from decode_node.settings import DecodeSettings

log = logging.getLogger(__name__)

_CALIBRATED_BATCH = 8
_DOUBLING_WIDTHS = 2  # attention has the layers' FLOP at a context of 6 hidden sizes, and a third of their rate
_BRISK_STEP_S = 0.08  # streams are still faster than people read


@dataclass
class _Request:
    work: Decoding
    sequence: Sequence
    ticket: Ticket | None
    sampler: Sampler

    def span(self) -> Span:
        sequence = self.sequence
        end = sequence.computed + sequence.step_tokens
        sampler, delta = self.sampler if end == len(sequence.tokens) else None, self.work.position_delta
        return Span(sequence.tokens, sequence.computed, end, sequence.blocks, sampler, position_delta=delta)


class DecodeServer(DecodeNode):
    def __init__(self, settings: DecodeSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.max_batch = settings.max_batch
        self._requests: dict[int, _Request] = {}

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int:
        load = partial(ModelRunner, checkpoint, weights, compute, self.settings, max_batch=self.settings.max_batch)
        self._engine = await self.on_compute_thread(load)
        doubling_tokens = _DOUBLING_WIDTHS * self._engine.shape.hidden
        self._scheduler = DecodeScheduler(BlockPool(self._engine.blocks), self.settings.max_batch, doubling_tokens)
        self._threads = await self.on_compute_thread(torch.get_num_threads)
        self.kv_tokens = self._engine.blocks * BLOCK_TOKENS
        self.transports.register(self._engine.kv)
        return self._engine.max_tokens

    def calibrate(self) -> None:
        self._engine.calibrate(self.profiler, [(1, 1), (min(_CALIBRATED_BATCH, self.max_batch), 1)])
        self._engine.calibrate(self.prompt_profiler, [(1, 1), (1, CALIBRATED_PROMPT_TOKENS)])

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        request = self._requests.get(message.attempt)
        if isinstance(message, Decoding) and request is None:
            self._add(message)
        elif isinstance(message, Start) and request and request.ticket and not request.sequence.is_streaming:
            if message.token >= self._engine.shape.vocabulary:
                raise ValueError("the first token is outside the vocabulary")
            self._append(request, message.token)
        else:
            raise ValueError(f"a decode node did not expect {type(message).__name__}")

    def drop(self, attempt: int, reason: str) -> None:
        if request := self._requests.pop(attempt, None):
            if request.ticket:
                self.inbox.leave(request.ticket.bootstrap_room, reason)
            self._scheduler.release(request.sequence)

    async def step(self) -> bool:
        self._admit()
        for sequence in self._scheduler.evict():
            self.preempt(sequence.attempt)
        batch, preempted = self._scheduler.plan(
            self.throttle.least_priority, prefill_budget_tokens(self.prompt_profiler.profile)
        )
        for sequence in preempted:
            del self._requests[sequence.attempt]
            self.preempt(sequence.attempt)
        if not batch:
            return bool(preempted)
        spans, started_s = [self._requests[sequence.attempt].span() for sequence in batch], time.monotonic()
        try:
            tokens = await self.on_compute_thread(partial(self._run, spans, self._threads_for(batch)))
        except Exception as error:
            log.exception("a step failed")
            exit_if_faulted(self._engine.compute.device)
            for sequence in self._scheduler.apply(succeeded=False):
                self.fail(sequence.attempt, FailureKind.INTERNAL, f"its step failed: {error!r}")
            return True
        size = sum(sequence.step_tokens for sequence in batch)
        self.counters.update(steps=1, tokens_computed=size)
        self.note_step(size, started_s, max(sequence.tenant.priority for sequence in batch), size > len(batch))
        due = (sequence for sequence, span in zip(batch, spans, strict=True) if span.sampler)
        drawn = dict(zip(due, zip(tokens, self._engine.logprobs, strict=True), strict=True))
        emitted = []
        for sequence in self._scheduler.apply():
            if sequence.is_streaming:
                self.timer.step(sequence.attempt, started_s)
            else:
                self.timer.step(sequence.attempt, started_s, Role.PREFILL, tokens=sequence.step_tokens)
            if sequence not in drawn:
                continue
            request, (token, logprobs) = self._requests[sequence.attempt], drawn[sequence]
            if token is None:
                self.fail(sequence.attempt, FailureKind.INTERNAL, "the model's logits are not finite")
            else:
                emitted.append((sequence.attempt, len(sequence.tokens) - request.work.prompt_tokens, token, logprobs))
                self._append(request, token)
        self.emit(emitted)
        return True

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.queue.waiting),
            kv_blocks_used=scheduler.pool.used,
            kv_blocks_cached=scheduler.pool.cached,
            kv_blocks_total=scheduler.pool.total,
        )

    def sequences(self) -> Iterator[tuple[Decoding, int]]:
        for request in self._requests.values():
            yield request.work, 0 if request.ticket else max(0, request.sequence.prefilled - request.sequence.computed)

    def _threads_for(self, batch: list[Sequence]) -> int:
        """A step is bound by memory and a tower by arithmetic, so side by side they get more done than in turn."""
        is_urgent = any(sequence.is_interactive or not sequence.is_streaming for sequence in batch)
        if (
            self.throttle.should_yield_cores
            and not is_urgent
            and seconds(self.profiler.profile, len(batch)) < _BRISK_STEP_S
        ):
            self.counters["lending_steps"] += 1
            return max(1, self._threads // 2)
        return self._threads

    def _run(self, spans: list[Span], threads: int) -> list[int | None]:
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return self._engine.step(spans)

    def _add(self, work: Decoding) -> None:
        is_local = isinstance(work, LocalPrefill)
        if not (is_local or work.is_resumed or self._scheduler.queue.has_room(work.tenant, self.settings.max_waiting)):
            raise OverloadedError
        work.check(self._engine.shape.vocabulary, self._engine.max_tokens)
        ticket = _read_ticket(work) if isinstance(work, Decode) else None
        final_length = work.prompt_tokens + work.sampling.max_tokens
        sequence = Sequence(work.attempt, work.arrival_ns, work.token_ids, len(work.token_ids), final_length)
        sequence.tenant, sequence.is_resumed, sequence.has_kv = work.tenant, work.is_resumed, is_local
        sequence.keys = BlockKeys(self.salt, work.media_spans)
        sampler = Sampler.of(work.sampling, work.prompt_tokens, self._engine.grammars)
        self._requests[work.attempt] = _Request(work, sequence, ticket, sampler)
        self._scheduler.add(sequence)
        self._admit()
        if is_local and not sequence.blocks:
            self.decline(work.attempt)

    def _append(self, request: _Request, token: int) -> None:
        tokens = request.sequence.tokens
        tokens.append(token)
        if request.work.sampling.finish_reason(token, len(tokens) - request.work.prompt_tokens):
            self.drop(request.work.attempt, "the request ended")

    def _admit(self) -> None:
        for sequence in self._scheduler.admit():
            request = self._requests[sequence.attempt]
            if request.ticket:
                self._pull(sequence, request.ticket)
            elif isinstance(request.work, LocalPrefill) and request.work.suits(sequence.computed):
                self.accept(sequence.attempt, sequence.computed)
            else:
                self.decline(sequence.attempt)

    def _pull(self, sequence: Sequence, ticket: Ticket) -> None:
        def on_closed(failure: str | None) -> None:
            if failure:
                self.fail(sequence.attempt, FailureKind.TRANSFER, f"the KV did not arrive: {failure}")
            else:
                self._scheduler.receive(sequence)
                self.changed()

        self.counters["tokens_not_pulled"] += sequence.computed
        cached = sequence.computed // BLOCK_TOKENS
        lacking = sequence.blocks[cached : blocks_for(sequence.prefilled)]
        try:
            self.pull(ticket, self._engine.kv, lacking, self._scheduler.pool, on_closed, cached)
        except ValueError as error:
            self.fail(sequence.attempt, FailureKind.INVALID, str(error))


def _read_ticket(work: Decode) -> Ticket:
    try:
        ticket = msgspec.msgpack.decode(work.ticket, type=Ticket)
    except msgspec.DecodeError as error:
        raise ValueError(f"the KV ticket is not from a torch engine: {error}") from error
    work.check_room(ticket)
    return ticket
