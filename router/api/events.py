"""A response of server-sent events."""

import json
from types import TracebackType
from typing import Any, Self

from starlette.types import Send

from router.api.errors import as_request_error, error_body

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    """Ends with `[DONE]`. A failure inside the block becomes the event before that."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._pending = b""

    async def __aenter__(self) -> Self:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.add(error_body(as_request_error(error)))
        elif error:
            return False
        await self._send({"type": "http.response.body", "body": self._pending + b"data: [DONE]\n\n"})
        return True

    def add(self, data: dict[str, Any]) -> None:
        line = json.dumps(data, separators=(",", ":"))  # ASCII, so that no reader finds a line break in it
        self._pending += f"data: {line}\n\n".encode()

    async def flush(self) -> None:
        if self._pending:
            body, self._pending = self._pending, b""
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
