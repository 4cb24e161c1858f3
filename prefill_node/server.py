"""The prefill node's I/O: prompts and embeddings in, the first token and KV out."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import msgspec

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import exit_if_faulted
from common.engine.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.span import Span
from common.models.weights import Weights
from common.node.server import NodeServer, OverloadedError
from common.rpc.protocol import Admitted, AttemptMessage, FailureKind, Load, Need, Prefill, Role
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.prefix import BlockKeys
from common.scheduling.sampling_params import Logprobs
from common.scheduling.tenant import by_priority
from common.transfer.embeddings import EmbeddingPool, pool_pages
from prefill_node.inputs import Media, read_media
from prefill_node.kv_rooms import KvRooms
from prefill_node.prompt import Piece, Prompt
from prefill_node.scheduler import Chunk, PrefillScheduler
from prefill_node.settings import PrefillSettings

log = logging.getLogger(__name__)


@dataclass
class _Request:
    work: Prefill
    prompt: Prompt
    media: Media
    offered_blocks: int = 0


class PrefillServer(NodeServer):
    role = Role.PREFILL

    def __init__(self, settings: PrefillSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._requests: dict[int, _Request] = {}

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int:
        settings, width, dtype = self.settings, checkpoint.embedding_width, compute.dtype
        chunk_tokens = settings.chunk_tokens_on(compute.device.type)
        pages = pool_pages(settings.embedding_cache_size if checkpoint.has_tower else 0, width, dtype)
        self._embeddings = await self.on_compute_thread(partial(EmbeddingPool, pages, width, dtype, compute.device))
        load = partial(ModelRunner, checkpoint, weights, compute, settings, chunk_tokens=chunk_tokens)
        self._engine = engine = await self.on_compute_thread(load)
        self._scheduler = PrefillScheduler(BlockPool(engine.blocks), BlockPool(pages), chunk_tokens)
        self._rooms = KvRooms(self, engine.kv)
        self.transports.register(self._embeddings)
        return engine.max_tokens

    def calibrate(self) -> None:
        chunk_tokens = self.settings.chunk_tokens_on(self._engine.compute.device.type)
        self._engine.calibrate(self.profiler, [(1, BLOCK_TOKENS), (1, chunk_tokens)])

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if not isinstance(message, Prefill) or message.attempt in self._requests:
            raise ValueError(f"a prefill node did not expect {type(message).__name__}")
        if not message.is_resumed and not self._scheduler.queue.has_room(message.tenant, self.settings.max_waiting):
            raise OverloadedError
        message.check(self._engine.shape.vocabulary, self._engine.max_tokens)
        media = read_media(message, frames, self._embeddings.count)
        self._rooms.open(message)
        keys = BlockKeys(self.salt, media.media_spans).extend(message.token_ids)
        prompt = Prompt(message.attempt, message.arrival_ns, message.token_ids, media.pieces, keys)
        prompt.tenant, prompt.is_resumed = message.tenant, message.is_resumed
        self._requests[message.attempt] = _Request(message, prompt, media)
        self._scheduler.add(prompt)
        self._admit()

    def drop(self, attempt: int, reason: str) -> None:
        request = self._requests.pop(attempt, None)
        if request is None:
            return
        for piece, ticket in request.media.tickets.items():
            if piece.pages:
                self.inbox.leave(ticket.bootstrap_room, reason)
        self._rooms.abort(request.work, reason)
        self._scheduler.release(request.prompt)

    async def step(self) -> bool:
        self._admit()
        for prompt in self._scheduler.evict():
            self.preempt(prompt.attempt)
        chunks, started_s = self._scheduler.plan(self.throttle.least_priority), time.monotonic()
        if not chunks:
            return False
        try:
            tokens = await self.on_compute_thread(partial(self._engine.step, [self._span(c) for c in chunks]))
        except Exception as error:
            log.exception("a step failed")
            exit_if_faulted(self._engine.compute.device)
            for chunk in self._scheduler.apply(chunks, succeeded=False):
                self.fail(chunk.prompt.attempt, FailureKind.INTERNAL, f"its step failed: {error!r}")
            return True
        size = sum(chunk.end - chunk.start for chunk in chunks)
        self.counters.update(steps=1, tokens_computed=size)
        self.note_step(size, started_s, chunks[0].prompt.tenant.priority)
        drawn = zip(tokens, self._engine.logprobs, strict=True)
        first_tokens = dict(zip((chunk.prompt for chunk in chunks if chunk.is_last), drawn, strict=True))
        for chunk in self._scheduler.apply(chunks):
            request = self._requests[chunk.prompt.attempt]
            self.timer.step(chunk.prompt.attempt, started_s, tokens=chunk.end - chunk.start)
            if chunk.is_last:
                self._finish(request, *first_tokens[chunk.prompt])
            else:
                self._offer_kv(request)
        return True

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.queue.waiting),
            kv_blocks_used=scheduler.pool.used,
            kv_blocks_cached=scheduler.pool.cached,
            kv_blocks_total=scheduler.pool.total,
            embedding_pages_used=scheduler.embeddings.used,
        )

    def backlog(self) -> list[int]:
        waiting = ((prompt.tenant.priority, len(prompt.tokens)) for prompt in self._scheduler.queue.waiting)
        return by_priority([*waiting, *((each.tenant.priority, each.computable()) for each in self._scheduler.running)])

    def _admit(self) -> None:
        for prompt in self._scheduler.admit():
            request = self._requests[prompt.attempt]
            needed = [index for index, piece in enumerate(prompt.pieces) if piece.pages]
            self.counters["tokens_cached"] += prompt.computed
            if prompt.computed:
                self.timer.found_cached(prompt.attempt, tokens=prompt.computed)
            if needed:
                self.reply(Need(prompt.attempt, needed))
            self.reply(Admitted(prompt.attempt, prompt.computed, msgspec.msgpack.encode(request.work.kv)))
            try:
                for index in needed:
                    self._pull(request, prompt.pieces[index])
            except ValueError as error:
                self.fail(prompt.attempt, FailureKind.INVALID, str(error))
            else:
                self._offer_kv(request)

    def _pull(self, request: _Request, piece: Piece) -> None:
        ticket = request.media.tickets[piece]

        def on_closed(failure: str | None) -> None:
            if failure:
                reason = f"an embedding did not arrive: {failure}"
                self.fail(request.work.attempt, FailureKind.TRANSFER, reason, ticket.bootstrap_room)
            else:
                piece.arrived = True
                self.changed()

        self.pull(ticket, self._embeddings, piece.pages, self._scheduler.embeddings, on_closed)

    def _span(self, chunk: Chunk) -> Span:
        request = self._requests[chunk.prompt.attempt]
        media = [
            (position + row - rows.start, view)
            for piece in chunk.prompt.pieces
            for position, rows in piece.within(chunk.start, chunk.end)
            for row, view in self._embeddings.views(piece.pages, rows)
        ]
        work = request.work
        sampler = Sampler.of(work.sampling, work.prompt_tokens, self._engine.grammars) if chunk.is_last else None
        positions = request.media.mrope_positions
        positions = None if positions is None else positions[:, chunk.start : chunk.end]
        return Span(chunk.prompt.tokens, chunk.start, chunk.end, chunk.prompt.blocks, sampler, media, positions)

    def _finish(self, request: _Request, token: int | None, logprobs: Logprobs | None) -> None:
        work = request.work
        if token is None:
            self.fail(work.attempt, FailureKind.INTERNAL, "the model's logits are not finite")
            return
        self.emit([(work.attempt, len(work.token_ids) - work.prompt_tokens, token, logprobs)])
        if work.kv:
            self._offer_kv(request)
        else:
            self.drop(work.attempt, "the request ended")

    def _offer_kv(self, request: _Request) -> None:
        prompt = request.prompt
        last = prompt.computed == len(prompt.tokens)
        complete = len(prompt.blocks) if last else prompt.computed // BLOCK_TOKENS
        if complete > request.offered_blocks:
            self._rooms.offer(request.work, prompt.blocks[request.offered_blocks : complete], last)
            request.offered_blocks = complete
