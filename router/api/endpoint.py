"""A route that runs a model, as a plain ASGI endpoint: it must notice a disconnect at any moment."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from router.api.admission import Admission
from router.api.errors import error_response
from router.service import Service

Body = TypeVar("Body")


class Endpoint(ABC, Generic[Body]):
    def __init__(self, service: Service, admission: Admission) -> None:
        self.service = service
        self.admission = admission

    @abstractmethod
    async def read(self, request: Request, held: ExitStack) -> Body:
        """Reads the whole body. `held` closes when the request ends."""

    @abstractmethod
    async def answer(self, body: Body, request: Request, send: Send) -> None:
        """Is cancelled when the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            with self.admission.place(), ExitStack() as held:
                work = asyncio.create_task(self.answer(await self.read(request, held), request, send))
                disconnect = asyncio.create_task(_disconnected(receive))
                try:
                    await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    disconnect.cancel()
                    work.cancel()
                with suppress(asyncio.CancelledError):
                    await work
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
