"""Starts the router."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import sys
from contextlib import suppress
from types import FrameType

import torch
import uvicorn

from common.config.resources import release_freed_memory
from common.private_names import require_names
from common.rpc.address import Address, is_loopback
from common.telemetry.port import serve_metrics
from common.telemetry.startup import StartupTimer
from common.transfer import segments
from router.api.app import create_app
from router.api.connections import Acceptor, most_requests
from router.auth.keys import Keyring
from router.cluster.fleet import Fleet
from router.drain import STRAGGLER_S, Drain
from router.service import Service
from router.settings import RouterSettings
from router.tls import tls_context

log = logging.getLogger(__name__)

_GRACE_S = STRAGGLER_S + 1
_POLL_S = 0.02
_FLUSH_S = 2
_MAX_FRAME_BYTES = 16 << 20  # the native API carries only text
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close it first
_DAY_S = 86_400
_SWITCH_S = 0.0005  # the event loop waits this long for a busy thread, after each of its system calls


class _Server(uvicorn.Server):
    """uvicorn's own shutdown would close every WebSocket at once. It follows the drain."""

    def __init__(self, config: uvicorn.Config, drain: Drain, listener: socket.socket, settings: RouterSettings) -> None:
        super().__init__(config)
        require_names("uvicorn", uvicorn.Server, "capture_signals", "handle_exit", "startup", "shutdown")
        require_names("uvicorn", self, "server_state", "should_exit")
        require_names("uvicorn", self.server_state, "connections")
        config.load()
        self._acceptor = Acceptor(listener, config, self.server_state, settings.upload_timeout_s, tls_context(settings))
        self._drain = drain
        self._loop = asyncio.get_running_loop()
        self._is_hurried = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._acceptor.start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        asyncio.run_coroutine_threadsafe(self._leave(sig), self._loop)

    async def _leave(self, sig: int) -> None:
        self._is_hurried = sig != signal.SIGTERM or self._drain.has_begun
        await self._drain.run(at_once=self._is_hurried)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would also reset a new connection, whose first request is on its way."""
        self._acceptor.close()
        deadline_s = self._loop.time() + STRAGGLER_S
        while not self._is_hurried and self._loop.time() < deadline_s:
            await asyncio.sleep(_POLL_S)
            connections = self.server_state.connections
            if not self._acceptor.is_opening and all(getattr(connection, "cycle", True) for connection in connections):
                break
        await super().shutdown(sockets)


async def serve(settings: RouterSettings) -> None:
    startup = StartupTimer()
    address = Address(settings.host, settings.port)
    listener = address.listen()
    metrics_listener = Address(settings.host, settings.metrics_port).listen() if settings.metrics_port else None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that never reads again would keep its place for ever
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(1000 * min(settings.stall_timeout_s, _DAY_S))
        )
    torch.set_num_threads(1)  # media workers are the router's parallelism
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each prompt would visit its thread pool
    sys.setswitchinterval(_SWITCH_S)
    segments.keep_sweeping()
    settings = settings.model_copy(update={"max_requests": most_requests(settings.max_requests)})
    keyring = Keyring(settings)
    if not keyring.has_keys and not is_loopback(settings.host):
        log.warning("there is no --api-key, so anyone who reaches %s may use, load and unload models", address)
    fleet = Fleet([Address.parse(node) for node in settings.node], settings.node_wait_s, settings.peer_policy)
    service = Service(fleet, settings)
    await service.loader.start()
    service.adapters.start()
    startup.end_phase("models")
    config = uvicorn.Config(
        create_app(service, keyring, settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=min(_MAX_FRAME_BYTES, settings.max_body_size),
        ws_per_message_deflate=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    server = _Server(config, service.drain, listener, settings)
    gc.freeze()  # or a full collection walks all of torch and transformers in the middle of a stream
    release_freed_memory()
    startup.end_phase("routes")
    log.info("listening on %s://%s after %s", settings.scheme, address, startup)
    async with asyncio.TaskGroup() as tasks:
        chores = [tasks.create_task(chore) for chore in (fleet.discover(), service.catalog.keep_in_step())]
        chores += [tasks.create_task(chore) for chore in (service.adapters.try_preloaded(), service.balancer.run())]
        if metrics_listener:
            chores.append(tasks.create_task(serve_metrics(metrics_listener, service.metrics, service.readiness_error)))
        await server.serve()
        for chore in chores:
            chore.cancel()
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(service.traces.flush), _FLUSH_S)
