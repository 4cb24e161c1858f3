"""The routes."""

import secrets
import time
from typing import Any

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.admission import Admission
from router.api.chat import ChatCompletions
from router.api.errors import error_response
from router.api.transcriptions import Transcriptions
from router.errors import RequestError
from router.service import ServedModel, Service
from router.settings import ServingSettings

_PROBES = ("/health", "/ready")


def create_app(service: Service, settings: ServingSettings) -> ASGIApp:
    admission = Admission(settings)
    endpoints: dict[str, ASGIApp] = {
        "/v1/chat/completions": ChatCompletions(service, admission),
        "/v1/audio/transcriptions": Transcriptions(service, admission, "transcribe"),
        "/v1/audio/translations": Transcriptions(service, admission, "translate"),
    }
    routes: list[BaseRoute] = [Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()]
    app = FastAPI(title="Triptych", openapi_url=None, routes=routes)
    started = int(time.time())

    def card(model: ServedModel) -> dict[str, Any]:
        return {"id": model.id.name, "object": "model", "created": started, "owned_by": "triptych"}

    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestError)
    async def on_error(_: Request, error: Exception) -> Response:
        return error_response(error)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        service.check_ready()
        return {"status": "ready"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(model) for model in service.models.values()]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        return card(service.model(name))

    @app.get("/v1/fleet")
    async def fleet() -> dict[str, Any]:
        return service.describe_fleet()

    return _require_key(app, settings.api_key) if settings.api_key else app


def _require_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())
        refusal = RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
        await (app if has_key or scope["path"] in _PROBES else error_response(refusal))(scope, receive, send)

    return guarded
