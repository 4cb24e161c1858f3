"""Accepts the router's connections, bounds their number, and closes those that never finish a request's headers."""

import asyncio
import logging
import os
import resource
import socket
import ssl
import time
from contextlib import suppress
from functools import partial

import psutil
import uvicorn
from starlette.requests import Request
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from common.private_names import require_names
from router.api.endpoint import discard_body
from router.api.errors import error_response
from router.errors import out_of_room
from router.telemetry import metrics

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 50_000
_SERVED_SHARE, _REFUSED_SHARE = 0.6, 0.1  # of the descriptors. The rest are for nodes, downloads and files.
_BACKLOG = 4096
_ACCEPTS_PER_TURN = 512
_MAX_HEADER_BYTES, _FIRST_READ_BYTES = 256 << 10, 16 << 10
_DISPENSABLE_AFTER_S = 1
_REFUSAL_TIMEOUT_S, _HANDSHAKE_TIMEOUT_S = 2, 10
_SWEEP_S, _PAUSE_S = 0.5, 0.02


def most_requests(wanted: int) -> int:
    """Requests give way by priority, and connections cannot. So a flood must meet the limit on requests first."""
    most = max(1, min(_MAX_CONNECTIONS, int(_SERVED_SHARE * _free_descriptors())) // 2)
    if most < wanted:
        log.warning("--max-requests is lowered to %d, since the router may open few files (ulimit -n)", most)
    return min(wanted, most)


def _free_descriptors() -> int:
    return int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds())


class Acceptor:
    """uvloop's own server takes one connection in each turn of the loop, so under load a new one waits for long."""

    def __init__(
        self,
        listener: socket.socket,
        config: uvicorn.Config,
        state: ServerState,
        timeout_s: float,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.tls = tls
        self.config, self.state, self.timeout_s = config, state, timeout_s
        self.idle: dict[_Connection, tuple[float, float]] = {}
        """Those with no request under way, the longest idle first: since when, and until when."""
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._opening = 0
        hooks = "on_message_begin", "on_headers_complete", "on_response_complete"
        require_names("uvicorn", HttpToolsProtocol(config, state, {}), "cycle", "app", "transport", *hooks)
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        free = _free_descriptors()
        self._most_served = min(_MAX_CONNECTIONS, int(_SERVED_SHARE * free))
        self._most_open = self._most_served + max(1, min(_MAX_CONNECTIONS, int(_REFUSED_SHARE * free)))

    @property
    def is_opening(self) -> bool:
        return bool(self._opening)

    def start(self) -> None:
        self._listener.setblocking(False)
        self._listener.listen(_BACKLOG)
        self._resume()
        self._sweep()

    def close(self) -> None:
        self._accept()  # or those that the kernel has taken would be reset
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self) -> None:
        """New connections wait in the kernel meanwhile."""
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_PAUSE_S, self._resume)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            count = len(self.state.connections) + self._opening
            if count >= self._most_open:
                return self._pause()
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return None
            except ConnectionError:
                continue
            except OSError as error:
                out_of_room(f"the router cannot accept a connection: {error.strerror}")
                return self._pause()
            self._open(client, is_refused=count >= self._most_served and not self._close_an_idle_one())
        return None

    def _open(self, client: socket.socket, is_refused: bool) -> None:
        """The coroutine is run by hand. A task would begin only in the loop's next turn."""

        def finish(_: object) -> None:
            self._opening -= 1
            with suppress(StopIteration, OSError):
                opening.send(None)

        handshake_s = min(self.timeout_s, _HANDSHAKE_TIMEOUT_S) if self.tls else None
        connection = partial(_Connection, self, is_refused)
        opening = self._loop.connect_accepted_socket(
            connection, client, ssl=self.tls, ssl_handshake_timeout=handshake_s
        )
        try:
            opening.send(None).add_done_callback(finish)
            self._opening += 1
        except OSError:  # it has been reset already
            client.close()

    def _close_an_idle_one(self) -> bool:
        connection, (since_s, _) = next(iter(self.idle.items()), (None, (0, 0)))
        if connection is None or time.monotonic() - since_s < _DISPENSABLE_AFTER_S:
            return False
        connection.give_up()
        return True

    def _sweep(self) -> None:
        now_s = time.monotonic()
        for connection in [each for each, (_, until_s) in self.idle.items() if until_s < now_s]:
            connection.give_up()
        self._loop.call_later(_SWEEP_S, self._sweep)

    async def refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The app of a connection beyond the limit. A router that is full is still alive."""
        if scope["path"] == "/health":
            return await self.config.loaded_app(scope, receive, send)  # type: ignore[no-any-return]
        await discard_body(Request(scope, receive))
        limit = f"{self._most_served} connections, since it may open only {self._descriptors} files (ulimit -n)"
        response = error_response(out_of_room(f"the router is at its limit of {limit}"), scope["path"])
        response.headers["Connection"] = "close"
        metrics.refusals.labels("overloaded").inc()
        return await response(scope, receive, send)


class _Connection(HttpToolsProtocol):
    """uvicorn times only the silence after a response, and takes headers of any length."""

    def __init__(self, acceptor: Acceptor, is_refused: bool) -> None:
        super().__init__(acceptor.config, acceptor.state, {})
        self._acceptor = acceptor
        self._is_refused = is_refused
        self._header_bytes: int | None = None
        if is_refused:
            self.app, self.ws_protocol_class = acceptor.refuse, None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait(_REFUSAL_TIMEOUT_S if self._is_refused else self._acceptor.timeout_s)
        if self._acceptor.tls:
            return
        with suppress(OSError):  # the request is usually here already, and uvloop would need two more turns to see it
            self.data_received(os.read(transport.get_extra_info("socket").fileno(), _FIRST_READ_BYTES))

    def connection_lost(self, exc: Exception | None) -> None:
        self._acceptor.idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The headers exceed {_MAX_HEADER_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0
        if self.cycle and self.cycle.response_complete:
            self._wait(self._acceptor.timeout_s)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._acceptor.idle.pop(self, None)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_refused:
            self.transport.close()
        elif self.cycle.response_complete and not self.transport.is_closing():
            self._wait(self.config.timeout_keep_alive)  # also for the rest of a body that was refused

    def give_up(self) -> None:
        del self._acceptor.idle[self]
        self.transport.close()

    def _wait(self, timeout_s: float) -> None:
        self._acceptor.idle.pop(self, None)
        self._acceptor.idle[self] = (now_s := time.monotonic()), now_s + timeout_s
