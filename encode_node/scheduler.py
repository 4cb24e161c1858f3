"""Decides which pieces to fetch and encode, and which embeddings to keep.

Features are requested only for the next few pieces of each priority, so a burst of images waits in the routers
as keys and not here as pixels.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import Generic, TypeVar

from common.errors import TooLargeError
from common.scheduling.aging import PriorityAging
from common.scheduling.fair_queue import FairQueue
from common.scheduling.tenant import DEFAULT_TENANT, Priority, Tenant, by_priority

F = TypeVar("F")

_RUN_ROWS = 2048  # of one request stay together. Two photos that took turns would both be late.


@dataclass(eq=False)
class Piece(Generic[F]):
    key: bytes
    rows: int
    page_count: int
    rooms: dict[int, None] = field(default_factory=dict)
    """Who wants the embedding, oldest first. They pin its pages."""
    pages: list[int] = field(default_factory=list)
    supplier: int | None = None
    """The room whose router was asked for the features."""
    features: F | None = None
    running: bool = False
    encoded: bool = False


class EncodeScheduler(Generic[F]):
    def __init__(self, pages: int, batch: int, batch_rows: float = inf) -> None:
        """`batch_rows` bounds a batch's activations where a piece is a whole image. A larger piece runs alone."""
        self._total_pages = pages
        self._batch, self._batch_rows = batch, batch_rows
        self._window = 2 * batch + 1  # the next batch arrives while this one runs
        self._free = list(reversed(range(pages)))
        self._pieces: dict[tuple[bytes, int], Piece[F]] = {}
        self._by_room: dict[int, Piece[F]] = {}
        self.queue = FairQueue[Piece[F]]()
        self._aging = PriorityAging()
        self._run: tuple[int | None, Piece[F] | None, int] = None, None, 0  # its attempt, last piece and rows
        self._active: list[Piece[F]] = []  # these have their pages, but no embedding yet
        self._cached: OrderedDict[Piece[F], None] = OrderedDict()  # encoded and unwanted, oldest first
        self.cached_pages = 0

    @property
    def running(self) -> int:
        return sum(piece.running for piece in self._active)

    @property
    def waiting(self) -> int:
        return len(self.queue.waiting) + len(self._active) - self.running

    @property
    def used_pages(self) -> int:
        return self._total_pages - len(self._free) - self.cached_pages

    @property
    def top_priority(self) -> Priority | None:
        return max(map(self.queue.priority, (*self._active, *self.queue.heads().values())), default=None)

    def backlog(self) -> list[int]:
        return by_priority((self.queue.priority(piece), piece.rows) for piece in (*self.queue.waiting, *self._active))

    def want(
        self,
        room: int,
        key: bytes,
        rows: int,
        page_count: int,
        tenant: Tenant = DEFAULT_TENANT,
        attempt: int | None = None,
    ) -> Piece[F]:
        """Attach a room to its piece, which may be encoded already."""
        if page_count > self._total_pages:
            raise TooLargeError(f"an embedding of {rows} rows does not fit in --embedding-cache-size")
        if room in self._by_room:
            raise ValueError(f"room {room} is in use")
        piece = self._pieces.get((key, rows))
        if piece is None:
            piece = self._pieces[key, rows] = Piece(key, rows, page_count)
            self._enqueue(piece, tenant, attempt)
        elif not piece.encoded and tenant.priority > self.queue.priority(piece):
            self.queue.remove(piece)
            self._enqueue(piece, tenant, attempt)
            if piece.pages:
                self.queue.admit(piece)
        elif piece in self._cached:
            del self._cached[piece]
            self.cached_pages -= piece.page_count
        piece.rooms[room] = None
        self._by_room[room] = piece
        return piece

    def requests(self) -> list[int]:
        """The rooms whose features should be asked for now."""
        while piece := self._next():
            if piece.page_count > len(self._free) + self.cached_pages:
                break  # until consumers have taken what pins the pool
            while piece.page_count > len(self._free):
                oldest, _ = self._cached.popitem(last=False)
                self.cached_pages -= oldest.page_count
                self._forget(oldest)
            piece.pages = sorted(self._free.pop() for _ in range(piece.page_count))  # so that copies are long
            self.queue.admit(piece)
            self._active.append(piece)
        rooms = []
        for piece in self._active:
            if piece.features is None and piece.supplier not in piece.rooms:
                piece.supplier = next(iter(piece.rooms))
                rooms.append(piece.supplier)
        return rooms

    def awaited(self, room: int) -> Piece[F] | None:
        """The piece whose features this room was asked for, if they are still wanted."""
        piece = self._by_room.get(room)
        return piece if piece and piece.supplier == room and not piece.encoded and piece.features is None else None

    def plan(self) -> list[Piece[F]]:
        """A batch serves one priority. Background does not slip in while Interactive features are on their way."""
        priority_of, least = self.queue.priority, Priority.BACKGROUND
        if any(priority_of(piece) is Priority.INTERACTIVE and piece.features is None for piece in self._active):
            least = Priority.BACKGROUND if self._aging.is_overdue(Priority.BACKGROUND) else Priority.NORMAL
        ready = [piece for piece in self._active if piece.features is not None and priority_of(piece) >= least]
        if not ready:
            return []
        priority = self._aging.choose({priority_of(piece) for piece in ready})
        self._aging.note(priority, {priority_of(piece) for piece in self._active})
        ready = sorted((piece for piece in ready if priority_of(piece) is priority), key=self.queue.rank)[: self._batch]
        totals = accumulate(piece.rows for piece in ready)
        batch = ready[: max(1, sum(rows <= self._batch_rows for rows in totals))]
        for piece in batch:
            piece.running = True
        return batch

    def apply(self, piece: Piece[F], succeeded: bool) -> list[int]:
        """End a piece's step. Returns the rooms that waited for it; after a failure they are detached."""
        rooms = list(piece.rooms)
        self._active.remove(piece)
        self.queue.remove(piece)
        piece.running, piece.encoded, piece.features = False, succeeded, None
        if not succeeded:
            for room in rooms:
                del self._by_room[room]
            self._forget(piece)
        elif not rooms:
            self._keep(piece)
        return rooms

    def release(self, room: int) -> None:
        piece = self._by_room.pop(room, None)
        if piece is None:
            return
        del piece.rooms[room]
        if piece.rooms or piece.running:
            return
        if piece.encoded:
            self._keep(piece)
            return
        if piece.pages:
            self._active.remove(piece)
        self.queue.remove(piece)
        self._forget(piece)

    def _enqueue(self, piece: Piece[F], tenant: Tenant, attempt: int | None) -> None:
        owner, previous, rows = self._run
        if attempt is None or attempt != owner or rows + piece.rows > _RUN_ROWS:
            previous, rows = None, 0
        self.queue.add(piece, tenant, piece.rows, beside=previous)
        self._run = attempt, piece, rows + piece.rows

    def _next(self) -> Piece[F] | None:
        active = [self.queue.priority(piece) for piece in self._active]
        heads = self.queue.heads()
        piece = self.queue.next()
        if piece and active.count(self.queue.priority(piece)) < self._window:
            return piece
        return next((head for priority, head in heads.items() if active.count(priority) < self._window), None)

    def _keep(self, piece: Piece[F]) -> None:
        self._cached[piece] = None
        self.cached_pages += piece.page_count

    def _forget(self, piece: Piece[F]) -> None:
        del self._pieces[piece.key, piece.rows]
        self._free += piece.pages
