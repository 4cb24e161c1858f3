"""Streamed responses: a JSON object for each server-sent event, or on each line."""

import json
import secrets
from collections.abc import Callable
from json.encoder import encode_basestring_ascii
from types import TracebackType
from typing import Any, Self

from starlette.types import Send

from router.api.errors import as_request_error, error_body
from router.api.replies import WithTimeline

_as_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so that no reader finds a line break in it


class LineStream:
    """A failure inside the block becomes the last message."""

    media_type = "application/x-ndjson"
    _template, _ending = "%s\n", ""

    def __init__(self, send: Send, describe_failure: Callable[[Exception], object]) -> None:
        self._send = send
        self._describe_failure = describe_failure
        self._pending: list[str] = []

    async def __aenter__(self) -> Self:
        headers = [
            (b"content-type", f"{self.media_type}; charset=utf-8".encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.add(self._describe_failure(error))
        elif error:
            return False
        await self._send({"type": "http.response.body", "body": "".join([*self._pending, self._ending]).encode()})
        return True

    def add(self, data: object) -> None:
        self._pending.append(self._template % _as_json(data))

    def adder(self, data: Callable[[str], object]) -> Callable[[str], None]:
        """Adds `data` of any text, for a tenth of the time. `data` must hold its text once."""
        hole = secrets.token_hex(16)
        before, after = (self._template % _as_json(data(hole))).split(f'"{hole}"')
        return lambda text: self._pending.append(before + encode_basestring_ascii(text) + after)

    async def flush(self) -> None:
        if self._pending:
            body, self._pending = "".join(self._pending).encode(), []
            await self._send({"type": "http.response.body", "body": body, "more_body": True})


class EventStream(LineStream):
    media_type = "text/event-stream"
    _template, _ending = "data: %s\n\n", "data: [DONE]\n\n"

    def __init__(self, send: Send, timeline: Callable[[], WithTimeline]) -> None:
        super().__init__(send, lambda error: {**error_body(as_request_error(error)), **timeline()})


class NamedEventStream(LineStream):
    """Each event is named after its `type`, and none marks the end."""

    media_type = "text/event-stream"

    def add(self, data: Any) -> None:
        self._pending.append(f"event: {data['type']}\ndata: {_as_json(data)}\n\n")
