"""The decode duty: another node's KV and first token in, or a short text to compute here; tokens out."""

from functools import partial

from common.engine.interface import Report, Request
from common.node.language import DutyHandler, LanguageServer
from common.rpc.protocol import AttemptMessage, Declined, Decode, Decoding, FailureKind, LocalPrefill, Start
from common.scheduling.duty import Duty


class DecodeHandler(DutyHandler):
    messages = (Decode, LocalPrefill, Start)

    def __init__(self, node: LanguageServer) -> None:
        super().__init__(node)
        self._requests: dict[int, Request] = {}
        self._rooms: dict[int, int] = {}  # by attempt, from when its KV is pulled

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        if isinstance(message, Start):
            self._start(message)
            return
        assert isinstance(message, Decoding)
        request = Request.of(message, Duty.DECODE if isinstance(message, Decode) else Duty.BOTH, message.media_spans)
        request.position_delta = message.position_delta
        if isinstance(message, Decode):
            request.kv_room, request.kv_location = message.kv, message.kv_location
        elif isinstance(message, LocalPrefill):
            media_end = max((span.stop for span in message.media_spans), default=0)  # its embeddings are not on offer
            request.least_cached_tokens = max(message.least_cached_tokens, media_end)
        self._requests[message.attempt] = request
        self.node.add(request)
        if self.engine.kv is None:  # then the room only confirms, and needs no blocks to be entered
            self._pull_kv(request)

    def apply(self, report: Report) -> None:
        for attempt in report.declined:
            if attempt in self._requests:
                self.node.reply(Declined(attempt))
                self.node.end(attempt, "it goes to another node")
        for attempt, cached_tokens in report.admitted.items():
            if request := self._requests.get(attempt):
                self._admitted(request, cached_tokens)
        for attempt in report.kv_read:
            if attempt in self._rooms:
                self.node.inbox.landed(self._rooms[attempt])

    def drop(self, attempt: int, reason: str) -> None:
        self._requests.pop(attempt, None)
        if attempt in self._rooms:
            self.node.inbox.leave(self._rooms.pop(attempt), reason)

    def _start(self, start: Start) -> None:
        request = self._requests.get(start.attempt)
        if request is None or request.kv_room is None or request.sequence.is_streaming:
            raise ValueError(f"a {self.node.role} node did not expect Start")
        if start.token >= self.engine.vocabulary:
            raise ValueError("the first token is outside the vocabulary")
        self.node.append(request, start.token)

    def _admitted(self, request: Request, cached_tokens: int) -> None:
        if request.kv_room is None:
            self.node.counters["local_prefills"] += 1
            return
        self.node.counters["tokens_not_pulled"] += cached_tokens
        self._pull_kv(request)

    def _pull_kv(self, request: Request) -> None:
        if request.kv_room is None or request.work.attempt in self._rooms:
            return
        destination = self.engine.kv_destination(request, partial(self._kv_room_closed, request))
        try:
            self.node.inbox.pull(request.kv_room, destination)
        except ValueError as error:
            self.node.fail(request.work.attempt, FailureKind.INVALID, str(error))
        else:
            self._rooms[request.work.attempt] = request.kv_room.bootstrap_room

    def _kv_room_closed(self, request: Request, failure: str | None) -> None:
        if failure:
            self.node.room_failed(request.work.attempt, "the KV did not arrive", failure)
        else:
            self.engine.confirm(request)
            self.node.changed()
