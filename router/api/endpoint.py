"""A route that runs a model, as a plain ASGI endpoint: it must notice a disconnect at any moment."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from router.api.body_limits import BodyLimits
from router.api.errors import error_response
from router.drain import STRAGGLER_S, cut_short
from router.errors import RequestError
from router.service import Service
from router.telemetry.record import CLIENT_LEFT, recording

Body = TypeVar("Body", bound=BaseModel)


class Endpoint(ABC, Generic[Body]):
    body_type: type[Body]
    body_media_type: ClassVar[str] = "application/json"
    replies: ClassVar[dict[str, object]]
    """For the OpenAPI page: by media type, the type of a reply, or of each message in a streamed one."""

    def __init__(self, service: Service, admission: BodyLimits) -> None:
        self.service = service
        self.admission = admission

    async def read(self, request: Request, held: ExitStack) -> Body:
        """Reads the whole body. `held` closes when the request ends."""
        return self.body_type.model_validate(parse_json(await self.admission.read_json(request, held)))

    @abstractmethod
    async def answer(self, body: Body, request: Request, send: Send) -> None:
        """Is cancelled when the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with recording(self.service.traces, scope["path"], request.state.id, request.headers) as record:
            if not await self._serve(request, send):
                record.status = CLIENT_LEFT

    async def _serve(self, request: Request, send: Send) -> bool:
        """Whether the client stayed for the end."""
        has_replied = has_ended = False

        def reply(message: Message) -> Awaitable[None]:
            nonlocal has_replied, has_ended
            has_replied, has_ended = True, "body" in message and not message.get("more_body")
            return send(message)

        try:
            if self.service.drain.has_begun:
                await _discard_body(request)
            self.service.drain.check()
            with self.service.drain.holding() as is_over, ExitStack() as held:
                with self.admission.place(request.state.caller.tenant(None)):
                    body = await self.read(request, held)
                work = asyncio.create_task(self.answer(body, request, reply))
                disconnect = asyncio.create_task(_disconnected(request.receive))
                try:
                    await asyncio.wait([work, disconnect, is_over], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    disconnect.cancel()
                    work.cancel()
                with suppress(asyncio.CancelledError):
                    await work
                if is_over.done() and not has_replied:
                    raise cut_short()
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(request.scope, request.receive, reply)
        return has_ended


def parse_json(text: str | bytearray) -> Any:
    try:  # this holds the event loop half as long as pydantic's parser
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the message is not valid JSON: {error}") from error


async def _discard_body(request: Request) -> None:
    """To close on a client that is still sending would reset the connection, and lose the reply."""
    with suppress(TimeoutError):
        async with asyncio.timeout(STRAGGLER_S):
            async for _ in request.stream():
                pass


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
