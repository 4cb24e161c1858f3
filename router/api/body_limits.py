"""Bounds on the bodies that clients send: on their size, on their number, and on how long they may take."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from starlette.requests import ClientDisconnect, Request

from router.api.json_body import JsonBody
from router.budget import Claim
from router.errors import RequestError, too_many_requests
from router.resources import SharedResources
from router.settings import ServingSettings

_MIN_BYTES_PER_S = 16 << 10
_SILENT_AFTER_S = 3
_SMALL_BODY_BYTES = 1 << 20  # these are not counted, so that large uploads cannot lock chats out
_FORM_FIELDS_BYTES = 64 << 10


class BodyLimits:
    def __init__(self, settings: ServingSettings, resources: SharedResources) -> None:
        self._settings = settings
        self._resources = resources
        self._heard_s: dict[Claim, float] = {}  # of each body that is being read, when it last made progress

    @contextmanager
    def place(self, claim: Claim) -> Iterator[None]:
        """Among those whose body is being read. The service bounds the requests that have been read."""
        self._heard_s[claim] = time.monotonic()
        try:
            if len(self._heard_s) > (limit := self._settings.max_requests):
                refusal = too_many_requests(limit)
                if (loser := self._least_entitled()) is claim:
                    raise refusal
                del self._heard_s[loser]
                loser.revoke(refusal)
            yield
        finally:
            self._heard_s.pop(claim, None)

    async def read_json(self, request: Request) -> JsonBody:
        """The body counts against the buffer until the request ends, since its media stays in memory that long."""
        body = JsonBody()
        async with aclosing(self._chunks(request, self._settings.max_body_size, "--max-body-size")) as chunks:
            async for chunk in chunks:
                self.buffer(request.state.claim, "body", body.size_bytes + len(chunk))
                body.feed(chunk)
        return body

    def buffer(self, claim: Claim, what: str, size_bytes: int) -> None:
        """Count a body, or a reply that is sent whole. Call this again when it grows."""
        if size_bytes > _SMALL_BODY_BYTES:
            self._resources.bodies.hold(claim, (claim, what), size_bytes)

    @contextmanager
    def gathering_reply(self, claim: Claim) -> Iterator[None]:
        """Meanwhile, a full buffer may refuse or displace a large reply, although it has tokens."""
        claim.unsent_reply_in = self._resources.bodies
        try:
            yield
        finally:
            claim.unsent_reply_in = None

    async def upload(self, request: Request) -> AsyncGenerator[bytes, None]:
        """A form, whose file goes to temporary disk."""
        claim, size_bytes = request.state.claim, 0
        limit_bytes = self._settings.max_media_size + _FORM_FIELDS_BYTES
        async with aclosing(self._chunks(request, limit_bytes, "--max-media-size")) as chunks:
            async for chunk in chunks:
                size_bytes += len(chunk)
                self._resources.disk.hold(claim, (claim, "upload"), max(0, size_bytes - _FORM_FIELDS_BYTES))
                yield chunk

    def _least_entitled(self) -> Claim:
        """One that has gone silent, or else the slowest of the client with the most, in the lowest priority."""
        held, silent_before_s = Counter(claim.tenant for claim in self._heard_s), time.monotonic() - _SILENT_AFTER_S

        def right(claim: Claim) -> tuple[bool, int, float, float]:
            tenant, heard_s = claim.tenant, self._heard_s[claim]
            return heard_s > silent_before_s, tenant.priority, -held[tenant] / tenant.weight, heard_s

        return min(self._heard_s, key=right)

    async def _chunks(self, request: Request, limit_bytes: int, flag: str) -> AsyncGenerator[bytes, None]:
        too_large = RequestError(f"the body exceeds the server's {flag}", status=413, code="body_too_large")
        if int(request.headers.get("content-length", 0)) > limit_bytes:
            raise too_large
        loop, timeout_s, has_more = asyncio.get_running_loop(), self._settings.upload_timeout_s, True
        deadline_s = loop.time() + timeout_s
        while has_more:
            try:
                async with asyncio.timeout_at(deadline_s):
                    message = await request.receive()
            except TimeoutError:
                lag = f"stalled for {timeout_s:g} s, or fell that far behind {_MIN_BYTES_PER_S >> 10} KiB/s"
                raise RequestError(f"the body {lag} (the server's --upload-timeout-s)", status=408) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            limit_bytes -= len(chunk)
            if limit_bytes < 0:
                raise too_large
            # Bytes buy time, so a large body may take long, and a trickle may not.
            deadline_s = min(deadline_s + len(chunk) / _MIN_BYTES_PER_S, loop.time() + timeout_s)
            if request.state.claim in self._heard_s:
                self._heard_s[request.state.claim] = time.monotonic()
            yield chunk
