"""The prefill duty: a prompt and its embeddings in; the first token out, and the KV if another node decodes."""

from dataclasses import dataclass, field
from functools import partial

from common.engine.interface import KvOffer, Report, Request
from common.node.language import DutyHandler, LanguageServer
from common.rpc.protocol import NOT_NEEDED, AttemptMessage, FailureKind, Handoff, Need, Prefill
from common.rpc.rooms import Ticket
from common.scheduling.duty import Duty
from common.scheduling.sequence import Piece
from common.transfer.outbox import Delivery
from prefill_node.inputs import read_media


@dataclass
class _Prompt:
    request: Request
    tickets: dict[Piece, Ticket]
    pulled: list[Ticket] = field(default_factory=list)
    last_offer: KvOffer | None = None


class PrefillHandler(DutyHandler):
    messages = (Prefill,)

    def __init__(self, node: LanguageServer) -> None:
        super().__init__(node)
        self._prompts: dict[int, _Prompt] = {}
        self._attempt_by_room: dict[int, int] = {}
        self._kv_rooms = node.open_outbox(self.engine.kv, self._kv_room_closed, self._kv_delivered).rooms

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        assert isinstance(message, Prefill)
        media = read_media(message, frames, self.engine.embedding_pages)
        duty = Duty.PREFILL if message.kv else self.engine.config.duty
        request = Request.of(message, duty, media.spans)
        request.sequence.pieces, request.kv_room = list(media.tickets), message.kv
        request.mrope_positions, request.position_delta = media.mrope_positions, media.position_delta
        if message.kv:
            self._kv_rooms.open(message.kv.bootstrap_room)
            self._attempt_by_room[message.kv.bootstrap_room] = message.attempt
        self._prompts[message.attempt] = _Prompt(request, media.tickets)
        self.node.add(request)

    def apply(self, report: Report) -> None:
        for attempt, pieces in report.needed.items():
            if prompt := self._prompts.get(attempt):
                self._pull_embeddings(prompt, pieces)
        for attempt, offer in report.kv_offers.items():
            if prompt := self._prompts.get(attempt):
                self._offer_kv(prompt, offer)
        for attempt, _, _ in report.tokens:
            if (prompt := self._prompts.get(attempt)) and prompt.pulled:
                self._leave_embeddings(prompt, NOT_NEEDED)  # another request may have computed their part meanwhile

    def drop(self, attempt: int, reason: str) -> None:
        prompt = self._prompts.pop(attempt, None)
        if prompt is None:
            return
        self._leave_embeddings(prompt, reason)
        if room := prompt.request.kv_room:  # before the blocks are freed, so that no copy of them is confirmed
            del self._attempt_by_room[room.bootstrap_room]
            self._kv_rooms.abort(room.bootstrap_room, reason)

    def _pull_embeddings(self, prompt: _Prompt, indexes: list[int]) -> None:
        request, attempt = prompt.request, prompt.request.work.attempt
        self.node.reply(Need(attempt, indexes, self.engine.ranks))
        for index in indexes:
            piece = request.sequence.pieces[index]
            ticket = prompt.tickets[piece]
            try:
                self.engine.pull_embedding(request, piece, ticket, partial(self._embedding_closed, attempt, ticket))
            except ValueError as error:
                self.node.fail(attempt, FailureKind.INVALID, str(error))
                return
            prompt.pulled.append(ticket)

    def _leave_embeddings(self, prompt: _Prompt, reason: str) -> None:
        while prompt.pulled:
            self.engine.leave_embedding(prompt.pulled.pop(), reason)

    def _embedding_closed(self, attempt: int, ticket: Ticket, failure: str | None) -> None:
        if failure:
            self.node.room_failed(attempt, "an embedding did not arrive", failure, ticket.bootstrap_room)
        self.node.changed()

    def _offer_kv(self, prompt: _Prompt, offer: KvOffer) -> None:
        room = prompt.request.kv_room
        if room is None:
            return
        if prompt.last_offer is None:
            self.node.reply(Handoff(prompt.request.work.attempt, offer.location))
        prompt.last_offer = offer
        if offer.blocks or offer.is_last:
            self._kv_rooms.offer(room.bootstrap_room, offer.blocks, offer.is_last)

    def _kv_delivered(self, room: int, delivery: Delivery) -> None:
        attempt = self._attempt_by_room.get(room)
        if attempt is not None and (offer := self._prompts[attempt].last_offer):
            delivery.size_bytes += offer.size_bytes
        self.node.delivered(attempt, delivery)

    def _kv_room_closed(self, room: int, failure: str | None) -> None:
        attempt = self._attempt_by_room.get(room)
        if attempt is not None and failure:
            self.node.room_failed(attempt, "could not hand over the KV", failure)
        elif attempt is not None:
            self.node.drop(attempt, "the KV was handed over")
        self.node.changed()
