"""The `torch` engine: joins the scheduler to the model runner, and both to a node."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute, use_threads
from common.device.copies import exit_if_faulted
from common.engine.grammar import Constraint
from common.engine.interface import Engine, EngineConfig, EngineHost, KvOffer, Report, Request, Step, StepLimits
from common.engine.sampling.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.scheduler import Chunk, Scheduler
from common.engine.torch.span import Span
from common.fair_semaphore import FairExecutor
from common.models.weights import Weights
from common.rpc.protocol import FailureKind, Load
from common.rpc.rooms import Ticket
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from common.scheduling.duty import Duty
from common.scheduling.prefix import BlockKeys
from common.scheduling.sampling_params import Logprobs
from common.scheduling.sequence import Piece, Sequence
from common.scheduling.step_profile import CALIBRATED_PROMPT_TOKENS, StepProfiler
from common.transfer.embeddings import EmbeddingPool, pool_pages
from common.transfer.inbox import Destination, OnClosed
from common.transfer.pages import Pages
from common.transfer.transports import Transports

log = logging.getLogger(__name__)

_CALIBRATED_BATCH = 8
_MASKS_BUDGET_S = 0.04
_DOUBLING_WIDTHS = 2  # attention has the layers' FLOP at a context of 6 hidden sizes, and a third of their rate


@dataclass
class _Entry:
    request: Request
    sampler: Sampler
    compiling: asyncio.Task[None] | None = None
    """Until its grammar is compiled, the scheduler does not know of it."""
    was_admitted: bool = False
    offered_blocks: int = 0


@dataclass
class _Outcome:
    tokens: list[tuple[Sequence, int | None, Logprobs | None]] = field(default_factory=list)
    errors: dict[Sequence, str] = field(default_factory=dict)
    deferred: set[Sequence] = field(default_factory=set)


class TorchEngine(Engine):
    def __init__(self, config: EngineConfig, host: EngineHost) -> None:
        super().__init__(config, host)
        self._entries: dict[Sequence, _Entry] = {}
        self._quick_compiler, self._slow_compiler = FairExecutor(1, "grammars"), FairExecutor(1, "large-grammars")

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.choose(self.config.settings, checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        return Transports(self.config.settings.transport, self.config.settings.host, compute.device)

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        config, width, on_compute_thread = self.config, checkpoint.embedding_width, self.host.on_compute_thread
        self._chunk_tokens = config.chunk_tokens_on(compute)
        sizing = config.pools(checkpoint, compute)
        sizes = {"chunk_tokens": self._chunk_tokens, "max_batch": config.max_batch}
        self._runner = runner = await on_compute_thread(
            lambda: ModelRunner(
                checkpoint, weights, compute, config.settings, shares_kv=config.duty.prefills, pools=sizing, **sizes
            )
        )
        pages = pool_pages(
            sizing.embedding_bytes(runner.max_tokens, runner.blocks * BLOCK_TOKENS), width, compute.dtype
        )
        self._embeddings = await on_compute_thread(partial(EmbeddingPool, pages, width, compute.dtype, compute.device))
        pools, doubling_tokens = (BlockPool(runner.blocks), BlockPool(pages)), _DOUBLING_WIDTHS * runner.shape.hidden
        self._scheduler = Scheduler(*pools, self._chunk_tokens, config.max_batch, doubling_tokens, runner.state_blocks)
        self.vocabulary, self.max_tokens, self.kv_format = runner.shape.vocabulary, runner.max_tokens, runner.kv_format
        self.kv, self.kv_tokens, self.embedding_pages = runner.kv, runner.blocks * BLOCK_TOKENS, pages
        self.kv_token_bytes = runner.kv_token_bytes
        self.host.transports.register(runner.kv)  # first, so that its handle lets peers read nothing else
        if config.duty.prefills:
            self.host.transports.register(self._embeddings)

    def calibrate(self, profiler: StepProfiler, prompt_profiler: StepProfiler) -> None:
        duty, chunk_tokens = self.config.duty, self._chunk_tokens
        lengths = {1, min(CALIBRATED_PROMPT_TOKENS, chunk_tokens)} if duty.decodes else {BLOCK_TOKENS}
        if duty.prefills:
            lengths.add(chunk_tokens)
        if duty.decodes:
            self._runner.calibrate(profiler, [(1, 1), (min(_CALIBRATED_BATCH, self.config.max_batch), 1)])
        self._runner.calibrate(prompt_profiler, [(1, length) for length in sorted(lengths)])

    def add(self, request: Request) -> None:
        work, sequence = request.work, request.sequence
        sequence.keys = BlockKeys(self.host.salt + work.salt, request.media_spans)
        if self._runner.attends_both_ways:
            sequence.whole_runs = [run for piece in sequence.pieces for run in piece.ranges]
        sampler = Sampler.of(work.sampling, work.prompt_tokens, self._runner.grammars, work.salt)
        self._entries[sequence] = entry = _Entry(request, sampler)
        if sampler.constraint:
            entry.compiling = asyncio.create_task(self._schedule_once_compiled(request, sampler.constraint))
        else:
            self._schedule(request)

    def pull_embedding(self, request: Request, piece: Piece, ticket: Ticket, on_closed: OnClosed) -> None:
        def closed(failure: str | None) -> None:
            piece.arrived = failure is None
            self._scheduler.wake(request.sequence)
            on_closed(failure)

        destination = self._destination(self._embeddings, piece.pages, self._scheduler.pages.pool, closed)
        self.host.inbox.pull(ticket, destination)

    def leave_embedding(self, ticket: Ticket, reason: str) -> None:
        self.host.inbox.leave(ticket.bootstrap_room, reason)

    def kv_destination(self, request: Request, on_closed: OnClosed) -> Destination:
        sequence = request.sequence
        cached = sequence.computed // BLOCK_TOKENS
        lacking = sequence.blocks[cached : blocks_for(sequence.initial_length)].tolist() + sequence.state.blocks
        return self._destination(self._runner.kv, lacking, self._scheduler.pool, on_closed, cached)

    def confirm(self, request: Request) -> None:
        if request.sequence in self._entries:
            self._scheduler.confirm(request.sequence)

    def remove(self, request: Request) -> None:
        entry = self._entries.pop(request.sequence, None)
        if entry and entry.compiling:
            entry.compiling.cancel()
        elif entry:
            self._scheduler.release(request.sequence)

    async def step(self, limits: StepLimits) -> bool:
        scheduler = self._scheduler
        while victim := scheduler.grow():
            self._preempt([victim])
        self._report_admitted(scheduler.admit())
        while victims := scheduler.pages.evict() or scheduler.evict():
            self._preempt(victims)
            self._report_admitted(scheduler.admit())
        if chunks := scheduler.plan(limits.prefill_budget):
            self.host.report(await self._run(chunks, limits.threads))
        return bool(chunks)

    def active(self) -> list[Sequence]:
        return [*self._scheduler.running, *self._scheduler.queue.heads().values()]

    def load(self) -> Load:
        pool = self._scheduler.pool
        return Load(
            kv_blocks_used=pool.used,
            kv_blocks_cached=pool.cached,
            kv_blocks_total=pool.total,
            embedding_pages_used=self._scheduler.pages.pool.used,
        )

    async def _schedule_once_compiled(self, request: Request, constraint: Constraint) -> None:
        work, output = request.work, request.sequence.tokens[request.work.prompt_tokens :]
        compiler = self._quick_compiler if constraint.is_quick else self._slow_compiler
        try:
            await compiler.run(work.tenant, partial(constraint.allowed, output))
        except Exception as error:
            self.host.report(Report(failed={work.attempt: (FailureKind.INVALID, f"its grammar failed: {error!r}")}))
            return
        self._entries[request.sequence].compiling = None
        self._schedule(request)
        self.host.changed()

    def _schedule(self, request: Request) -> None:
        sequence, least = request.sequence, request.least_cached_tokens
        self._scheduler.add(sequence)
        admitted = self._scheduler.admit()
        if least is not None and (sequence not in admitted or sequence.computed < least):
            self.host.report(Report(declined=[sequence.attempt]))
        self._report_admitted([each for each in admitted if each in self._entries])

    def _preempt(self, victims: list[Sequence]) -> None:
        self.host.report(Report(preempted=[sequence.attempt for sequence in victims]))

    async def _run(self, chunks: list[Chunk], threads: int) -> Report:
        report, started_s = Report(), time.monotonic()
        spans = {chunk.sequence: self._span(chunk) for chunk in chunks}
        if self._runner.launches_at_once(spans.values()):
            outcome = await self._launch_here(spans, threads)
        else:
            outcome = await self.host.on_compute_thread(partial(self._compute, spans, threads))
        for sequence, error in outcome.errors.items():
            report.failed[sequence.attempt] = FailureKind.STEP, f"its step failed: {error}"
        undone = {*outcome.errors, *outcome.deferred}
        report.step = _describe(chunks, outcome.deferred, started_s)
        for chunk in self._scheduler.apply(undone):
            if not chunk.sequence.duty.decodes and chunk.sequence not in undone:
                self._offer_kv(chunk.sequence, report)
        for sequence, token, logprobs in outcome.tokens:
            if token is None:
                report.failed[sequence.attempt] = FailureKind.INTERNAL, "the model's logits are not finite"
            elif sequence in self._entries:
                report.tokens.append((sequence.attempt, token, logprobs))
        return report

    async def _launch_here(self, spans: dict[Sequence, Span], threads: int) -> _Outcome:
        """So the device does not wait for another thread to wake."""
        try:
            tokens = await self.host.on_compute_thread(self._runner.launch(list(spans.values())))
        except Exception as error:
            return await self.host.on_compute_thread(partial(self._compute, spans, threads, error))
        return _Outcome(list(zip(spans, tokens, self._runner.logprobs, strict=True)))

    def _compute(self, spans: dict[Sequence, Span], threads: int, failure: Exception | None = None) -> _Outcome:
        """A batch that fails is run again in halves, so that only the sequence at fault fails.

        With a `failure`, the whole batch has been tried already.
        """
        if self._runner.compute.device.type == "cpu":
            use_threads(threads)
        outcome = _Outcome(deferred=_prepare_masks(spans))
        whole = (
            {each: span for each, span in spans.items() if each not in outcome.deferred} if outcome.deferred else spans
        )
        batches = [whole]
        while batches:
            batch = batches.pop()
            try:
                if failure and batch is whole:
                    raise failure
                tokens = self._runner.step(list(batch.values()))
            except Exception as error:
                exit_if_faulted(self._runner.compute.device)
                if batch is whole:
                    log.exception("a step failed")
                if len(batch) == 1:
                    outcome.errors[next(iter(batch))] = repr(error)
                else:
                    items, half = list(batch.items()), len(batch) // 2
                    batches += [dict(items[half:]), dict(items[:half])]
            else:
                sampling = batch if len(tokens) == len(batch) else [each for each in batch if spans[each].sampler]
                outcome.tokens += zip(sampling, tokens, self._runner.logprobs, strict=True)
        return outcome

    def _span(self, chunk: Chunk) -> Span:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        entry, tokens = self._entries[sequence], sequence.tokens
        request, state = entry.request, sequence.state
        if not chunk.is_prompt and not state.blocks:
            return Span(tokens, start, end, sequence.blocks, entry.sampler, (), None, request.position_delta)
        media: list[tuple[int, torch.Tensor]] = []
        positions: NDArray[np.int64] | None = None
        if chunk.is_prompt:
            for piece in sequence.pieces:
                for position, rows in piece.within(start, end):
                    views = self._embeddings.views(piece.pages, rows)
                    media += [(position + row - rows.start, view) for row, view in views]
            if request.mrope_positions is not None:
                positions = request.mrope_positions[:, start:end]
        sampler = entry.sampler if chunk.samples else None
        states = state.restored or state.blocks, [blocks for blocks in (state.blocks, state.saved) if blocks]
        return Span(tokens, start, end, sequence.blocks, sampler, media, positions, request.position_delta, *states)

    def _report_admitted(self, sequences: list[Sequence]) -> None:
        """A prompt that overlaps its encoding is admitted several times. The node hears of the first."""
        report = Report(needed={each.attempt: pieces for each, pieces in self._scheduler.pages.admit().items()})
        for sequence in sequences:
            entry = self._entries[sequence]
            if not entry.was_admitted:
                entry.was_admitted, report.admitted[sequence.attempt] = True, sequence.computed
            if sequence.duty is Duty.PREFILL:
                self._offer_kv(sequence, report)
        if report.admitted or report.needed or report.kv_offers:
            self.host.report(report)

    def _offer_kv(self, sequence: Sequence, report: Report) -> None:
        """Blocks go as they fill, so that the copy overlaps the rest of the prompt, once all embeddings are here."""
        if sequence.is_partial:
            return
        entry, is_last = self._entries[sequence], sequence.computed == sequence.initial_length
        complete = len(sequence.blocks) if is_last else sequence.computed // BLOCK_TOKENS
        blocks = sequence.blocks[entry.offered_blocks : complete].tolist() + (sequence.state.blocks if is_last else [])
        report.kv_offers[sequence.attempt] = KvOffer(blocks, is_last)
        entry.offered_blocks = complete

    def _destination(
        self, pool: Pages, pages: list[int], owner: BlockPool, on_closed: OnClosed, skipped: int = 0
    ) -> Destination:
        """`owner` gets the pages back only once no late write can land in them."""

        def on_settled() -> None:
            owner.release(pages)
            self.host.changed()

        owner.hold(pages)
        return Destination(pool, pages, on_closed, on_settled, skipped)


def _prepare_masks(spans: dict[Sequence, Span]) -> set[Sequence]:
    """The cheapest first. Returns the sequences that sit this step out, so that a slow grammar slows only its own."""
    constrained = [
        (sequence, span.sampler.constraint, span.sampler.prompt_tokens)
        for sequence, span in spans.items()
        if span.sampler and span.sampler.constraint
    ]
    deferred, spent_s = set(), 0.0
    for sequence, constraint, prompt_tokens in sorted(constrained, key=lambda each: each[1].cost_s):
        if spent_s < _MASKS_BUDGET_S:
            with suppress(Exception):  # the step meets it again, and fails that sequence alone
                constraint.allowed(spans[sequence].tokens[prompt_tokens:])
            spent_s += constraint.cost_s
        else:
            constraint.cost_s /= 2  # so that its turn comes
            deferred.add(sequence)
    return deferred


def _describe(chunks: list[Chunk], deferred: set[Sequence], started_s: float) -> Step:
    step = Step(started_s)
    for chunk in chunks:
        if chunk.sequence in deferred:
            continue
        if chunk.is_prompt:
            step.prompts[chunk.sequence.attempt] = chunk.end - chunk.start
        else:
            step.streams.append(chunk.sequence.attempt)
    return step
