"""Bounds on the bodies that clients send."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager

from starlette.requests import ClientDisconnect, Request

from common.scheduling.quota import Quota
from common.scheduling.tenant import Tenant
from router.errors import RequestError
from router.settings import ServingSettings

_BODY_IDLE_TIMEOUT_S = 60
_SMALL_BODY_BYTES = 1 << 20  # these are not counted, so that large uploads cannot lock chats out
_FORM_FIELDS_BYTES = 64 << 10


class BodyLimits:
    def __init__(self, settings: ServingSettings) -> None:
        self._settings = settings
        self._readers = Quota()
        self._body_bytes = 0

    @contextmanager
    def place(self, tenant: Tenant) -> Iterator[None]:
        """Among those whose body is being read. The service bounds the requests that have been read."""
        if not self._readers.has_room(tenant, limit := self._settings.max_requests):
            raise RequestError(f"the router is at its limit of {limit} requests", status=503, code="overloaded")
        self._readers.take(tenant)
        try:
            yield
        finally:
            self._readers.give_back(tenant)

    async def read_json(self, request: Request, held: ExitStack) -> bytearray:
        """The body counts against the buffer until `held` closes, since its media stays in memory that long."""
        body, counted = bytearray(), 0
        async with aclosing(_chunks(request, self._settings.max_body_size, "--max-body-size")) as chunks:
            async for chunk in chunks:
                body += chunk
                counted = self.buffer(held, len(body), counted)
        return body

    def buffer(self, held: ExitStack, size_bytes: int, counted: int = 0) -> int:
        """Count a body, of which some may be counted already, until `held` closes. Returns how much of it counts."""
        if size_bytes <= _SMALL_BODY_BYTES:
            return 0
        self._count(size_bytes - counted)
        held.callback(self._count, counted - size_bytes)
        if self._body_bytes > max(self._settings.body_buffer_size, self._settings.max_body_size):
            raise RequestError("the router's --body-buffer-size is used up", status=503, code="overloaded")
        return size_bytes

    def upload(self, request: Request) -> AsyncGenerator[bytes, None]:
        return _chunks(request, self._settings.max_media_size + _FORM_FIELDS_BYTES, "--max-media-size")

    def _count(self, change_bytes: int) -> None:
        self._body_bytes += change_bytes


async def _chunks(request: Request, limit_bytes: int, flag: str) -> AsyncGenerator[bytes, None]:
    too_large = RequestError(f"the body exceeds the server's {flag}", status=413, code="body_too_large")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    has_more = True
    while has_more:
        try:
            async with asyncio.timeout(_BODY_IDLE_TIMEOUT_S):
                message = await request.receive()
        except TimeoutError:
            raise RequestError(f"the body stalled for {_BODY_IDLE_TIMEOUT_S} s", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        limit_bytes -= len(chunk)
        if limit_bytes < 0:
            raise too_large
        yield chunk
