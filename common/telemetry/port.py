"""`--metrics-port`: metrics and probes over HTTP, with no key.

It runs on the event loop, so a probe fails if that is stuck, and not while a model loads or a step runs.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from socket import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from common.private_names import require_names
from common.telemetry.families import MEDIA_TYPE


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # it goes on answering while the process drains


async def serve_metrics(
    listener: socket,
    metrics: Callable[[], Awaitable[bytes]],
    readiness_error: Callable[[], Awaitable[str | None]],
) -> None:
    """`readiness_error` says why the process is not ready."""
    require_names("uvicorn", uvicorn.Server, "capture_signals")

    async def get_metrics(_: Request) -> Response:
        return Response(await metrics(), media_type=MEDIA_TYPE)

    async def get_health(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def get_ready(_: Request) -> Response:
        reason = await readiness_error()
        return JSONResponse({"status": reason or "ready"}, 503 if reason else 200)

    app = Starlette(routes=[Route("/metrics", get_metrics), Route("/health", get_health), Route("/ready", get_ready)])
    await _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")).serve([listener])
