"""A route that runs a model, as a plain ASGI endpoint: it must notice a disconnect at any moment."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from router.api.body_limits import BodyLimits
from router.api.errors import error_response
from router.api.qos import presumed_tenant
from router.api.shared_fields import ModelFields
from router.budget import Claim
from router.drain import STRAGGLER_S, cut_short
from router.service import Service
from router.telemetry.record import CLIENT_LEFT, current_record, recording, request_id

Body = TypeVar("Body", bound=BaseModel)
T = TypeVar("T")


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
        with self.admission.place(request.state.claim):
            body = await self.admission.read_json(request)
        request.state.effort_bytes = body.effort_bytes
        fields = await self.offload(request, body.parse)  # apart, so that the event loop has a turn between the two
        validated = await self.offload(request, lambda: self.body_type.model_validate(fields))
        if isinstance(validated, ModelFields) and validated.request_id and "x-request-id" not in request.headers:
            current_record().id = request.state.id = request_id({"x-request-id": validated.request_id})
        return validated

    async def offload(self, request: Request, work: Callable[[], T]) -> T:
        """For work that grows with a JSON body."""
        return await self.service.resources.offload(request.state.claim.tenant, request.state.effort_bytes, work)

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
                await discard_body(request)
            self.service.drain.check()
            request.state.claim = claim = Claim(presumed_tenant(request))
            with self.service.drain.holding() as is_over, ExitStack() as held:
                async with claim.held():
                    await self._answer_unless_over(await self.read(request, held), request, reply, is_over)
                if is_over.done() and not has_replied:
                    raise cut_short()
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, request.scope["path"])(request.scope, request.receive, reply)
        return has_ended

    async def _answer_unless_over(
        self, body: Body, request: Request, send: Send, is_over: asyncio.Future[None]
    ) -> None:
        work = asyncio.create_task(self.answer(body, request, send))
        disconnect = asyncio.create_task(_disconnected(request.receive))
        try:
            await asyncio.wait([work, disconnect, is_over], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if work.cancel():
                await asyncio.wait([work])
        if not work.cancelled():
            work.result()


async def discard_body(request: Request) -> None:
    """To close on a client that is still sending would reset the connection, and lose the reply."""
    with suppress(TimeoutError):
        async with asyncio.timeout(STRAGGLER_S):
            async for _ in request.stream():
                pass


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
