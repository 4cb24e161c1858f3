"""The `torch` engine: joins the scheduler to the model runner, and both to a node."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import exit_if_faulted
from common.engine.interface import Engine, EngineConfig, EngineHost, KvOffer, Report, Request, Step, StepLimits
from common.engine.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.scheduler import Chunk, Scheduler
from common.engine.torch.span import Span
from common.models.weights import Weights
from common.rpc.protocol import FailureKind, Load
from common.rpc.rooms import Ticket
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from common.scheduling.duty import Duty
from common.scheduling.prefix import BlockKeys
from common.scheduling.sequence import Piece, Sequence
from common.scheduling.step_profile import CALIBRATED_PROMPT_TOKENS, StepProfiler
from common.scheduling.tenant import Priority
from common.transfer.embeddings import EmbeddingPool, pool_pages
from common.transfer.inbox import Destination, OnClosed
from common.transfer.pages import Pages
from common.transfer.transports import Transports

log = logging.getLogger(__name__)

_CALIBRATED_BATCH = 8
_DOUBLING_WIDTHS = 2  # attention has the layers' FLOP at a context of 6 hidden sizes, and a third of their rate


@dataclass
class _Entry:
    request: Request
    sampler: Sampler
    offered_blocks: int = 0


class TorchEngine(Engine):
    def __init__(self, config: EngineConfig, host: EngineHost) -> None:
        super().__init__(config, host)
        self._entries: dict[Sequence, _Entry] = {}

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.choose(self.config.settings, checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        return Transports(self.config.settings.transport, self.config.settings.host, compute.device)

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        config, width, on_compute_thread = self.config, checkpoint.embedding_width, self.host.on_compute_thread
        self._chunk_tokens = config.chunk_tokens_on(compute)
        pages = pool_pages(config.embedding_cache_size if checkpoint.has_tower else 0, width, compute.dtype)
        self._embeddings = await on_compute_thread(partial(EmbeddingPool, pages, width, compute.dtype, compute.device))
        sizes = {"chunk_tokens": self._chunk_tokens, "max_batch": config.max_batch}
        self._runner = runner = await on_compute_thread(
            lambda: ModelRunner(checkpoint, weights, compute, config.settings, shares_kv=config.duty.prefills, **sizes)
        )
        self._threads = await on_compute_thread(torch.get_num_threads)
        doubling_tokens = _DOUBLING_WIDTHS * runner.shape.hidden
        self._scheduler = Scheduler(
            BlockPool(runner.blocks), BlockPool(pages), self._chunk_tokens, config.max_batch, doubling_tokens
        )
        self.vocabulary, self.max_tokens = runner.shape.vocabulary, runner.max_tokens
        self.kv, self.kv_tokens, self.embedding_pages = runner.kv, runner.blocks * BLOCK_TOKENS, pages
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
        sequence.keys = BlockKeys(self.host.salt, request.media_spans)
        self._entries[sequence] = _Entry(request, Sampler.of(work.sampling, work.prompt_tokens, self._runner.grammars))
        self._scheduler.add(sequence)
        admitted, report = self._scheduler.admit(), Report()
        least = request.least_cached_tokens
        if least is not None and (sequence not in admitted or sequence.computed < least):
            self.remove(request)
            report.declined.append(sequence.attempt)
        self._note_admitted([each for each in admitted if each in self._entries], report)
        self.host.report(report)

    def pull_embedding(self, request: Request, piece: Piece, ticket: Ticket, on_closed: OnClosed) -> None:
        def closed(failure: str | None) -> None:
            piece.arrived = failure is None
            on_closed(failure)

        destination = self._destination(self._embeddings, piece.pages, self._scheduler.embeddings, closed)
        self.host.inbox.pull(ticket, destination)

    def leave_embedding(self, ticket: Ticket, reason: str) -> None:
        self.host.inbox.leave(ticket.bootstrap_room, reason)

    def kv_destination(self, request: Request, on_closed: OnClosed) -> Destination:
        sequence = request.sequence
        cached = sequence.computed // BLOCK_TOKENS
        lacking = sequence.blocks[cached : blocks_for(sequence.initial_length)]
        return self._destination(self._runner.kv, lacking, self._scheduler.pool, on_closed, cached)

    def confirm(self, request: Request) -> None:
        if request.sequence in self._entries:
            self._scheduler.confirm(request.sequence)

    def remove(self, request: Request) -> None:
        if self._entries.pop(request.sequence, None):
            self._scheduler.release(request.sequence)

    async def step(self, limits: StepLimits) -> bool:
        scheduler = self._scheduler
        if scheduler.queue.waiting:
            report = Report()
            self._note_admitted(scheduler.admit(), report)
            report.preempted = [sequence.attempt for sequence in scheduler.evict()]
            self.host.report(report)
        chunks, preempted = scheduler.plan(limits.least_priority, limits.prefill_budget)
        if preempted:
            for sequence in preempted:
                del self._entries[sequence]
            self.host.report(Report(preempted=[sequence.attempt for sequence in preempted]))
        if chunks:
            self.host.report(await self._run(chunks, limits))
        return bool(chunks or preempted)

    def load(self) -> Load:
        pool = self._scheduler.pool
        return Load(
            kv_blocks_used=pool.used,
            kv_blocks_cached=pool.cached,
            kv_blocks_total=pool.total,
            embedding_pages_used=self._scheduler.embeddings.used,
        )

    async def _run(self, chunks: list[Chunk], limits: StepLimits) -> Report:
        step = _describe(chunks, limits)
        threads = max(1, self._threads // 2) if step.has_yielded_cores else self._threads
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        try:
            tokens = await self.host.on_compute_thread(partial(self._compute, list(map(self._span, chunks)), threads))
        except Exception as error:
            log.exception("a step failed")
            exit_if_faulted(self._runner.compute.device)
            failure = FailureKind.STEP, f"its step failed: {error!r}"
            return Report(failed={chunk.sequence.attempt: failure for chunk in self._scheduler.apply(succeeded=False)})
        report = Report(step)
        for chunk in self._scheduler.apply():
            if chunk.sequence.duty is Duty.PREFILL:
                self._offer_kv(chunk.sequence, report)
        for sequence, token, logprobs in zip(sampling, tokens, self._runner.logprobs, strict=True):
            if token is None:
                report.failed[sequence.attempt] = FailureKind.INTERNAL, "the model's logits are not finite"
            elif sequence in self._entries:
                report.tokens.append((sequence.attempt, token, logprobs))
        return report

    def _compute(self, spans: list[Span], threads: int) -> list[int | None]:
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return self._runner.step(spans)

    def _span(self, chunk: Chunk) -> Span:
        sequence, start, end = chunk
        entry = self._entries[sequence]
        media: list[tuple[int, torch.Tensor]] = []
        positions: NDArray[np.int64] | None = None
        if chunk.is_prompt:
            for piece in sequence.pieces:
                for position, rows in piece.within(start, end):
                    views = self._embeddings.views(piece.pages, rows)
                    media += [(position + row - rows.start, view) for row, view in views]
            if entry.request.mrope_positions is not None:
                positions = entry.request.mrope_positions[:, start:end]
        sampler = entry.sampler if chunk.samples else None
        return Span(
            sequence.tokens, start, end, sequence.blocks, sampler, media, positions, entry.request.position_delta
        )

    def _note_admitted(self, sequences: list[Sequence], report: Report) -> None:
        for sequence in sequences:
            report.admitted[sequence.attempt] = sequence.computed
            if needed := [index for index, piece in enumerate(sequence.pieces) if piece.pages]:
                report.needed[sequence.attempt] = needed
            if sequence.duty is Duty.PREFILL:
                self._offer_kv(sequence, report)

    def _offer_kv(self, sequence: Sequence, report: Report) -> None:
        """Blocks go as they fill, so that the copy overlaps the rest of the prompt."""
        entry, is_last = self._entries[sequence], sequence.computed == sequence.initial_length
        complete = len(sequence.blocks) if is_last else sequence.computed // BLOCK_TOKENS
        report.kv_offers[sequence.attempt] = KvOffer(sequence.blocks[entry.offered_blocks : complete], is_last)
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


def _describe(chunks: list[Chunk], limits: StepLimits) -> Step:
    step = Step(time.monotonic(), priority=max(chunk.sequence.priority for chunk in chunks))
    for chunk in chunks:
        if chunk.is_prompt:
            step.prompts[chunk.sequence.attempt] = chunk.end - chunk.start
        else:
            step.streams.append(chunk.sequence.attempt)
    # Such a step is bound by memory and a tower by arithmetic, so side by side they get more done than in turn.
    step.has_yielded_cores = limits.may_yield_cores and not step.prompts and step.priority < Priority.INTERACTIVE
    return step
