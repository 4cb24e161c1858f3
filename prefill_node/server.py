"""The prefill node's I/O: prompts and embeddings in, the first token and KV out."""

import logging
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from common import wire
from common.engine.blocks import BLOCK_TOKENS, BlockPool
from common.engine.compute import Compute
from common.engine.engine import Engine
from common.engine.sampler import Sampler
from common.engine.span import Span
from common.models.checkpoint import Checkpoint
from common.models.weights import Weights
from common.node.protocol import Admitted, AttemptMessage, FailureKind, Load, Prefill, Role
from common.node.server import NodeServer, OverloadedError
from common.transfer.inbox import Destination
from common.transfer.messages import Ticket
from common.transfer.pages import EMBEDDING_ROWS_PER_PAGE, Pages, embedding_pages
from prefill_node.prompt import Piece, Prompt, block_keys, check_layout
from prefill_node.scheduler import Chunk, PrefillScheduler
from prefill_node.settings import PrefillSettings

log = logging.getLogger(__name__)

_CHUNK_TOKENS = {"cpu": 256, "cuda": 8192}


@dataclass
class _Request:
    work: Prefill
    prompt: Prompt
    tickets: dict[Piece, Ticket]
    mrope_positions: NDArray[np.int64] | None
    embeddings: dict[Piece, torch.Tensor] = field(default_factory=dict)
    offered_blocks: int = 0


class PrefillServer(NodeServer):
    role = Role.PREFILL

    def __init__(self, settings: PrefillSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._requests: dict[int, _Request] = {}
        self._attempt_by_room: dict[int, int] = {}

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int:
        load = partial(Engine, checkpoint, weights, compute, self.settings.kv_cache_size, shared=True)
        self._engine = engine = await self.on_compute_thread(load)
        self._embedding_width = checkpoint.embedding_width
        self._salt = msgspec.msgpack.encode((checkpoint.id, compute.dtype_name, weights.digest))
        chunk_tokens = self.settings.chunk_tokens or _CHUNK_TOKENS[compute.device.type]
        self._scheduler = PrefillScheduler(BlockPool(engine.blocks), chunk_tokens)
        self._rooms = self.open_outbox(engine.kv.pages, self._kv_room_closed).rooms
        return engine.max_tokens

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if not isinstance(message, Prefill) or message.attempt in self._requests:
            raise ValueError(f"a prefill node did not expect {type(message).__name__}")
        if len(self._scheduler.waiting) >= self.settings.max_waiting:
            raise OverloadedError
        self._engine.check(message)
        inputs = wire.decode(frames, wire.MultimodalInputs)
        tickets, positions = _read_pieces(message, inputs), _read_positions(message, inputs)
        if message.kv:
            self._rooms.open(message.kv.bootstrap_room)
            self._attempt_by_room[message.kv.bootstrap_room] = message.attempt
        keys = block_keys(self._salt, message.token_ids, list(tickets), positions)
        prompt = Prompt(message.attempt, message.arrival_ns, message.token_ids, list(tickets), keys)
        self._requests[message.attempt] = _Request(message, prompt, tickets, positions)
        self._scheduler.add(prompt)
        self._admit()

    def drop(self, attempt: int, reason: str) -> None:
        request = self._requests.pop(attempt, None)
        if request is None:
            return
        for piece in request.embeddings:
            self.inbox.leave(request.tickets[piece].bootstrap_room, reason)
        if request.work.kv:
            del self._attempt_by_room[request.work.kv.bootstrap_room]
            self._rooms.abort(request.work.kv.bootstrap_room, reason)
        self._scheduler.release(request.prompt)

    async def step(self) -> bool:
        self._admit()
        chunks = self._scheduler.plan()
        if not chunks:
            return False
        try:
            tokens = await self.on_compute_thread(partial(self._engine.step, [self._span(c) for c in chunks]))
        except Exception as error:
            log.exception("a step failed")
            for chunk in self._scheduler.apply(chunks, succeeded=False):
                self.fail(chunk.prompt.attempt, FailureKind.INTERNAL, f"its step failed: {error!r}")
            return True
        self.counters.update(steps=1, tokens_computed=sum(chunk.end - chunk.start for chunk in chunks))
        first_tokens = dict(zip((chunk.prompt for chunk in chunks if chunk.is_last), tokens, strict=True))
        for chunk in self._scheduler.apply(chunks):
            request = self._requests[chunk.prompt.attempt]
            if chunk.is_last:
                self._finish(request, first_tokens[chunk.prompt])
            else:
                self._offer_kv(request)
        return True

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks_used=scheduler.pool.used,
            kv_blocks_cached=scheduler.pool.cached,
            kv_blocks_total=scheduler.pool.total,
        )

    def _admit(self) -> None:
        for prompt in self._scheduler.admit():
            request = self._requests[prompt.attempt]
            missing = set(prompt.missing())
            needed = [index for index, piece in enumerate(prompt.pieces) if piece in missing]
            self.counters["tokens_cached"] += prompt.computed
            self.reply(Admitted(prompt.attempt, needed, prompt.computed, msgspec.msgpack.encode(request.work.kv)))
            try:
                for index in needed:
                    self._pull(request, prompt.pieces[index])
            except ValueError as error:
                self.fail(prompt.attempt, FailureKind.INVALID, str(error))
            else:
                self._offer_kv(request)

    def _pull(self, request: _Request, piece: Piece) -> None:
        dtype, width = self._engine.compute.dtype, self._embedding_width
        count, page_bytes = embedding_pages(piece.rows), EMBEDDING_ROWS_PER_PAGE * width * dtype.itemsize
        pages = Pages(count, page_bytes, torch.device("cpu"))

        def on_closed(failure: str | None) -> None:
            if failure:
                self.fail(request.work.attempt, FailureKind.TRANSFER, f"an embedding did not arrive: {failure}")
            else:
                piece.arrived = True
                self.changed()

        destination = Destination(count, page_bytes, lambda page, content, _: pages.write(page, content), on_closed)
        self.inbox.pull(request.tickets[piece], destination)
        request.embeddings[piece] = pages.data.view(dtype).view(-1, width)

    def _span(self, chunk: Chunk) -> Span:
        request = self._requests[chunk.prompt.attempt]
        media = [
            (position, embedding[rows])
            for piece, embedding in request.embeddings.items()
            for position, rows in piece.within(chunk.start, chunk.end)
        ]
        sampler = Sampler(request.work.sampling, request.work.prompt_tokens) if chunk.is_last else None
        positions = None if request.mrope_positions is None else request.mrope_positions[:, chunk.start : chunk.end]
        return Span(chunk.prompt.tokens, chunk.start, chunk.end, chunk.prompt.blocks, sampler, media, positions)

    def _finish(self, request: _Request, token: int | None) -> None:
        work = request.work
        if token is None:
            self.fail(work.attempt, FailureKind.INTERNAL, "the model's logits are not finite")
            return
        self.emit([(work.attempt, len(work.token_ids) - work.prompt_tokens, token)])
        if work.kv:
            self._offer_kv(request)
        else:
            self.drop(work.attempt, "the request ended")

    def _offer_kv(self, request: _Request) -> None:
        prompt = request.prompt
        last = prompt.computed == len(prompt.tokens)
        complete = len(prompt.blocks) if last else prompt.computed // BLOCK_TOKENS
        if request.work.kv and complete > request.offered_blocks:
            self._rooms.offer(request.work.kv.bootstrap_room, prompt.blocks[request.offered_blocks : complete], last)
            request.offered_blocks = complete

    def _kv_room_closed(self, room: int, failure: str | None) -> None:
        attempt = self._attempt_by_room.get(room)
        if attempt is not None and failure:
            self.fail(attempt, FailureKind.TRANSFER, f"could not hand over the KV: {failure}")
        elif attempt is not None:
            self.drop(attempt, "the KV was handed over")
        self.changed()


def _read_pieces(work: Prefill, inputs: wire.MultimodalInputs) -> dict[Piece, Ticket]:
    if len(inputs.mm_items) != len(work.piece_keys):
        raise ValueError(f"{len(inputs.mm_items)} items came with {len(work.piece_keys)} keys")
    tickets = {}
    for item, key in zip(inputs.mm_items, work.piece_keys, strict=True):
        try:
            ticket = msgspec.convert(item.encode_handshake, Ticket)
        except msgspec.ValidationError as error:
            raise ValueError(f"an item lacks a valid encode_handshake: {error}") from error
        tickets[Piece(key, [range(first, last + 1) for first, last in item.offsets or []])] = ticket
    check_layout(list(tickets), len(work.token_ids))
    return tickets


def _read_positions(work: Prefill, inputs: wire.MultimodalInputs) -> NDArray[np.int64] | None:
    positions = inputs.mrope_positions
    if positions is None:
        return None
    if (positions.dtype, positions.shape) != ("int64", [3, len(work.token_ids)]):
        raise ValueError(f"mrope_positions must be int64 of shape [3, {len(work.token_ids)}], not {positions}")
    return np.frombuffer(positions.data, np.int64).reshape(3, -1)
