"""The encode node's I/O: offers and features in, embeddings out through rooms."""

import time
from dataclasses import dataclass, field
from functools import partial

import torch

from common import identity, wire
from common.config.checkpoint import Checkpoint
from common.device.compute import Compute, use_threads
from common.models.weights import Weights
from common.node.device_share import Urgency
from common.node.server import NodeServer, OverloadedError
from common.rpc.protocol import (
    NOT_NEEDED,
    AttemptMessage,
    FailureKind,
    Features,
    Load,
    Miss,
    Offer,
    Role,
    SchedulerStats,
    Stage,
)
from common.scheduling.blocks import embedding_pages
from common.scheduling.quota import Quota
from common.scheduling.tenant import Tenant
from common.transfer import segments
from common.transfer.outbox import Delivery
from encode_node.runner import EncodeJob, EncodeRunner
from encode_node.scheduler import EncodeScheduler, Piece
from encode_node.settings import GPU_BATCH, EncodeSettings

_THREADS_PER_PIECE = 4  # fewer are kept busy by one piece, and small steps let prefill and cancels in sooner


@dataclass
class _Request:
    tenant: Tenant
    salt: bytes
    rooms: set[int] = field(default_factory=set)


class EncodeServer(NodeServer):
    def __init__(self, settings: EncodeSettings) -> None:
        super().__init__(Role.ENCODE, settings)
        self.settings = settings
        self._attempt_by_room: dict[int, int] = {}
        self._requests: dict[int, _Request] = {}  # by attempt, while it has rooms
        self._quota = Quota()
        self.profiler.meter.record(0, 0)  # a tower's work is in proportion to its rows

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        pool_bytes = self.settings.embedding_cache_size
        self._model_id, self.sharing_kernels = checkpoint.id, compute.kernels
        threads = await self.on_compute_thread(torch.get_num_threads)
        # The host's other nodes are loading too, and in each small copy our threads would spin for one without a core.
        await self.on_compute_thread(lambda: use_threads(max(1, threads // 2)))
        self._runner = await self.on_compute_thread(lambda: EncodeRunner(checkpoint, weights, compute, pool_bytes))
        await self.on_compute_thread(lambda: use_threads(threads))
        batch = max(1, threads // _THREADS_PER_PIECE) if compute.device.type == "cpu" else GPU_BATCH
        pages, rows = self._runner.pool.count, self.settings.encode_batch_rows
        self._scheduler = EncodeScheduler[identity.Features](pages, self.settings.encode_batch or batch, rows)
        self._rooms = self.open_outbox(self._runner.pool, self._room_closed, self._delivered).rooms
        segments.keep_sweeping()

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if isinstance(message, Offer):
            self._take_offer(message)
        elif isinstance(message, Features):
            self._take_features(message.attempt, wire.decode(frames, wire.EncodeRequest))
        self._request_features()

    def drop(self, attempt: int, reason: str) -> None:
        for room in sorted(self._requests[attempt].rooms) if attempt in self._requests else ():
            self._rooms.abort(room, reason)
            self._release(room)

    async def step(self) -> bool:
        self._request_features()
        batch = self._scheduler.plan()
        if not batch:
            return False
        jobs = [EncodeJob(piece.features, piece.rows, piece.pages) for piece in batch if piece.features]
        started_s = time.monotonic()
        errors = await self.on_compute_thread(partial(self._run, jobs, self.share.threads))
        if not any(errors):
            self.note_step(self.profiler, sum(job.rows for job in jobs), started_s)
        self.counters.update(steps=1, pieces_encoded=errors.count(None))
        self._time_step(batch, started_s)
        for piece, error in zip(batch, errors, strict=True):
            for room in self._scheduler.apply(piece, error is None):
                if error is None:
                    self._rooms.offer(room, piece.pages, last=True)
                elif room in self._attempt_by_room:
                    kind = FailureKind.INVALID if isinstance(error, ValueError) else FailureKind.INTERNAL
                    self.fail(self._attempt_by_room[room], kind, f"could not encode a piece: {error}")
        return True

    def urgency(self) -> Urgency | None:
        priority = self._scheduler.top_priority
        return None if priority is None else Urgency(priority)

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=scheduler.running,
            waiting=scheduler.waiting,
            embedding_pages_used=scheduler.used_pages,
            embedding_pages_cached=scheduler.cached_pages,
        )

    def stats(self) -> SchedulerStats:
        profiler, backlog = self.profiler, self._scheduler.backlog()
        return SchedulerStats(profiler.profile, backlog, handoff_s=self.handoff_s, cost=profiler.meter.cost)

    def _run(self, jobs: list[EncodeJob], threads: int) -> list[Exception | None]:
        if self._runner.pool.device.type == "cpu" and not self.sharing_kernels:
            use_threads(threads)
        return self._runner.run(jobs)

    def _time_step(self, batch: list[Piece[identity.Features]], started_s: float) -> None:
        rows: dict[int, list[int]] = {}
        for piece in batch:
            for attempt in {self._attempt_by_room[room] for room in piece.rooms}:
                rows.setdefault(attempt, []).append(piece.rows)
        for attempt, own in rows.items():
            self.timer.step(attempt, started_s, Stage.ENCODE, pieces=len(own), rows=sum(own))

    def _take_offer(self, offer: Offer) -> None:
        is_new = offer.attempt not in self._requests
        if is_new and not offer.is_resumed and not self._quota.has_room(offer.tenant, self.settings.max_waiting):
            raise OverloadedError
        pages = embedding_pages(offer.rows)
        piece = self._scheduler.want(offer.room, offer.key, offer.rows, pages, offer.tenant, offer.attempt)
        self._attempt_by_room[offer.room] = offer.attempt
        if is_new:
            self._requests[offer.attempt] = _Request(offer.tenant, offer.salt)
            self._quota.take(offer.tenant)
        self._requests[offer.attempt].rooms.add(offer.room)
        self._rooms.open(offer.room, offer.consumers)
        if piece.encoded:
            self.counters["cache_hits"] += 1
            self.timer.found_cached(offer.attempt, pieces=1, rows=offer.rows)
            self._rooms.offer(offer.room, piece.pages, last=True)

    def _take_features(self, attempt: int, request: wire.EncodeRequest) -> None:
        if len(request.items) != 1:
            raise ValueError(f"an EncodeRequest must have one item, not {len(request.items)}")
        item = request.items[0]
        try:
            main = segments.take(item.feature_shm) if item.feature_shm else item.feature
        except OSError as error:
            self.fail(attempt, FailureKind.TRANSFER, f"could not read features from shared memory: {error}")
            return
        if main is None or (item.feature and item.feature_shm):
            raise ValueError("an item must have either feature or feature_shm")
        self.counters["features_shm" if item.feature_shm else "features_inline"] += 1
        if piece := self._scheduler.awaited(request.bootstrap_room):
            salt = self._requests[self._attempt_by_room[request.bootstrap_room]].salt
            features = identity.Features(main, item.model_specific_data)
            if identity.piece_key(self._model_id, item.modality, features, salt) != piece.key:
                raise ValueError("the features do not match their key")  # or they would poison the cache
            piece.features = features

    def _request_features(self) -> None:
        for room in self._scheduler.requests():
            self.reply(Miss(self._attempt_by_room[room], room))

    def _delivered(self, room: int, delivery: Delivery) -> None:
        self.delivered(self._attempt_by_room.get(room), delivery)

    def _room_closed(self, room: int, failure: str | None) -> None:
        attempt = self._attempt_by_room.get(room)
        self._release(room)
        if failure and failure != NOT_NEEDED and attempt is not None:
            self.room_failed(attempt, "could not hand over an embedding", failure)
        self.changed()

    def _release(self, room: int) -> None:
        if (attempt := self._attempt_by_room.pop(room, None)) is not None:
            self._requests[attempt].rooms.remove(room)
            if not self._requests[attempt].rooms:
                self._quota.give_back(self._requests.pop(attempt).tenant)
        self._scheduler.release(room)
