"""One WebSocket, shared by many requests."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import suppress
from itertools import count
from typing import Any, Self

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from common.api.native import Failure
from triptych.client.errors import ConnectionLostError, TriptychError


class Connection:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._ids = count(1)
        self._events: dict[int, asyncio.Queue[Any]] = {}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, url: str, headers: dict[str, str]) -> Self:
        try:
            return cls(await connect(url, additional_headers=headers, max_size=None, compression=None))
        except InvalidStatus as error:
            response = httpx.Response(error.response.status_code, content=bytes(error.response.body or b""))
            raise TriptychError.of_response(response) from error
        except (OSError, ValueError, WebSocketException) as error:
            raise ConnectionLostError(f"cannot connect to {url}: {error}") from error

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    async def close(self) -> None:
        await self._socket.close()
        await self._reader

    async def request(self, kind: object) -> AsyncGenerator[dict[str, Any], None]:
        """Yields each event but `Accepted`. Closing this before the last one cancels the request."""
        id_, is_over = next(self._ids), False
        events = self._events[id_] = asyncio.Queue()
        try:
            if not self.is_open:
                events.put_nowait(None)
            await self._send(id_, kind)
            while not is_over:
                if (event := await events.get()) is None:
                    raise ConnectionLostError(f"the connection closed: {self._socket.protocol.close_exc}")
                if isinstance(event, dict):
                    tokens = event.get("Tokens", {})
                    is_over = "FleetDescription" in event or tokens.get("finished", False)
                    if tokens.get("error"):
                        raise TriptychError(Failure.model_validate(tokens["error"]))
                    yield event
        finally:
            del self._events[id_]
            if not is_over:
                await self._send(next(self._ids), {"Cancel": id_})

    async def _send(self, id_: int, kind: object) -> None:
        with suppress(ConnectionClosed):  # the reader tells every request
            await self._socket.send(json.dumps({"id": id_, "kind": kind}, ensure_ascii=False))

    async def _read(self) -> None:
        try:
            with suppress(ConnectionClosed):
                async for frame in self._socket:
                    message = json.loads(frame)
                    if events := self._events.get(message["id"]):
                        events.put_nowait(message["event"])
        finally:
            for events in self._events.values():
                events.put_nowait(None)
