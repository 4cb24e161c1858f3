"""The prefill node on vLLM: its ranks pull the embeddings, and its room confirms the KV that vLLM hands over."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.engine.vllm.job import Handoff, Job, Remote, Report
from common.engine.vllm.rank_messages import RankSetup
from common.models.weights import Weights
from common.node.server import OverloadedError
from common.node.vllm_server import VllmServer
from common.rpc.protocol import Admitted, AttemptMessage, FailureKind, Load, Need, Prefill, Role
from common.scheduling.blocks import BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.prefix import MediaSpan
from common.scheduling.sampling_params import Logprobs
from common.scheduling.tenant import by_priority
from common.transfer.embeddings import pool_pages
from common.transfer.outbox import Delivery
from prefill_node.inputs import Media, read_media
from prefill_node.kv_rooms import KvRooms
from prefill_node.ranks import Ranks
from prefill_node.settings import PrefillSettings


@dataclass(eq=False)
class _Request:
    work: Prefill
    media: Media
    media_spans: list[MediaSpan]
    asked: set[int] = field(default_factory=set)
    is_submitted: bool = False
    is_computed: bool = False


class VllmPrefillServer(VllmServer):
    role = Role.PREFILL

    def __init__(self, settings: PrefillSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._requests: dict[int, _Request] = {}
        self._queue = FairQueue[_Request]()  # for embedding pages

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int:
        settings, width, setup = self.settings, checkpoint.embedding_width, None
        self._pages = BlockPool(pool_pages(settings.embedding_cache_size, width, compute.dtype))
        if checkpoint.has_tower:
            self._ranks = Ranks(settings.tensor_parallel_size, self.transports)
            endpoint, pages = self._ranks.endpoint, self._pages.total
            setup = RankSetup(endpoint, pages, width, settings.transport, settings.host, settings.peer_policy)
        self._rooms = KvRooms(self, None)
        chunk_tokens = settings.chunk_tokens_on(compute.device.type)
        max_tokens = await self.start_engine(checkpoint, compute, setup, max_num_batched_tokens=chunk_tokens)
        if setup:
            await self._ranks.have_joined.wait()
        return max_tokens

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if not isinstance(message, Prefill) or message.attempt in self._requests:
            raise ValueError(f"a prefill node did not expect {type(message).__name__}")
        if not message.is_resumed and not self.quota.has_room(message.tenant, self.settings.max_waiting):
            raise OverloadedError
        message.check(self.engine.vocabulary, self.engine.max_tokens)
        media = read_media(message, frames, self._pages.total)
        if any(len(piece.ranges) != 1 for piece in media.pieces):
            raise ValueError("on vLLM, an item's rows must lie together in the prompt")
        request = _Request(message, media, media.media_spans)
        self._rooms.open(message)
        self._requests[message.attempt] = request
        self.quota.take(message.tenant)
        if media.pieces:
            self._queue.add(request, message.tenant, 0 if message.is_resumed else media.page_count, message.arrival_ns)
            self._admit()
        else:
            self._submit(request)

    def drop(self, attempt: int, reason: str) -> None:
        request = self._requests.pop(attempt, None)
        if request is None:
            return
        self.quota.give_back(request.work.tenant)
        self._rooms.abort(request.work, reason)
        for index in request.asked:
            self._ranks.leave(request.media.tickets[request.media.pieces[index]].bootstrap_room, reason)
        if not request.is_submitted:
            self._queue.remove(request)
            self._admit()
        else:
            self.command(partial(self.engine.remove, attempt), then=partial(self._free_pages, request))

    def apply(self, report: Report) -> None:
        for attempt in report.failed:
            self.fail(attempt, FailureKind.INTERNAL, "vLLM failed it")
        for attempt, computed in report.stalled.items():
            if request := self._requests.get(attempt):
                self._ask(request, computed)
        for attempt, connector in report.finished.items():
            if request := self._requests.get(attempt):
                self._finish(request, *report.tokens[attempt][0], report.cached_tokens.get(attempt, 0), connector)

    def delivered(self, attempt: int | None, delivery: Delivery) -> None:
        self.transports.note_used(delivery.transport)
        if attempt is not None:
            delivery.size_bytes = self.engine.kv_bytes(len(self._requests[attempt].work.token_ids))
        super().delivered(attempt, delivery)

    def load(self) -> Load:
        return Load(
            running=len(self._requests) - len(self._queue.waiting),
            waiting=len(self._queue.waiting),
            kv_blocks_used=self.blocks_used,
            kv_blocks_total=self.engine.blocks,
            embedding_pages_used=self._pages.used,
        )

    def backlog(self) -> list[int]:
        works = (request.work for request in self._requests.values() if not request.is_computed)
        return by_priority((work.tenant.priority, len(work.token_ids)) for work in works)

    def _admit(self) -> None:
        """A prompt gets pages for all its pieces: what vLLM's cache holds now may be gone when its turn comes."""
        while (request := self._queue.next()) and self._has_pages(request, []):
            for piece in request.media.pieces:
                piece.pages = self._pages.take(piece.page_count) or []
            self._queue.admit(request)
            self._submit(request)
        for request in self._queue.evict(self._has_pages):
            self.preempt(request.work.attempt)

    def _has_pages(self, request: _Request, leaving: list[_Request]) -> bool:
        return request.media.page_count <= self._pages.available + sum(each.media.page_count for each in leaving)

    def _submit(self, request: _Request) -> None:
        request.is_submitted = True
        work, connector = request.work, {"do_remote_decode": True} if request.work.kv else None
        job = Job(work, work.token_ids, 1, request.media_spans, request.media.mrope_positions, connector)
        self.command(partial(self.engine.add, job))

    def _ask(self, request: _Request, computed: int) -> None:
        attempt, media = request.work.attempt, request.media
        needed = [
            i
            for i, media_span in enumerate(request.media_spans)
            if media_span.stop > computed and i not in request.asked
        ]
        if needed:
            self.reply(Need(attempt, needed, self._ranks.count))
        for index in needed:
            piece = media.pieces[index]
            on_closed = partial(
                self._embedding_closed, attempt, index, piece.pages, media.tickets[piece].bootstrap_room
            )
            try:
                self._ranks.pull(media.tickets[piece], piece.pages, on_closed, partial(self._release, piece.pages))
            except ValueError as error:
                self.fail(attempt, FailureKind.INVALID, str(error))
                return
            self._pages.hold(piece.pages)
            request.asked.add(index)

    def _embedding_closed(self, attempt: int, index: int, pages: list[int], room: int, failure: str | None) -> None:
        if failure:
            self.fail(attempt, FailureKind.TRANSFER, f"an embedding did not arrive: {failure}", room)
        else:
            self.command(partial(self.engine.land, attempt, index, pages))

    def _finish(
        self,
        request: _Request,
        token: int,
        logprobs: Logprobs | None,
        cached_tokens: int,
        connector: dict[str, Any] | None,
    ) -> None:
        work, ticket = request.work, b""
        self._free_pages(request)
        self.counters["tokens_cached"] += cached_tokens
        if cached_tokens:
            self.timer.found_cached(work.attempt, tokens=cached_tokens)
        if work.kv and connector:
            ticket = msgspec.msgpack.encode(Handoff(work.kv, msgspec.convert(connector, Remote)))
            self._rooms.offer(work, [], last=True)
        self.reply(Admitted(work.attempt, cached_tokens, ticket))
        self.emit([(work.attempt, len(work.token_ids) - work.prompt_tokens, token, logprobs)])
        if not work.kv:
            self.drop(work.attempt, "the request ended")

    def _free_pages(self, request: _Request) -> None:
        if request.media.pieces and not request.is_computed:
            self._queue.remove(request)
        request.is_computed = True
        pages = [page for piece in request.media.pieces for page in piece.pages]
        for piece in request.media.pieces:
            piece.pages = []
        self._release(pages)

    def _release(self, pages: list[int]) -> None:
        self._pages.release(pages)
        self._admit()
        self.changed()
