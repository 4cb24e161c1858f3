"""The routes."""

import time
from collections.abc import Awaitable
from difflib import get_close_matches
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from common.release import release
from common.telemetry.families import MEDIA_TYPE
from router.api.adapters import LOAD_ROUTE, UNLOAD_ROUTE, LoadAdapter, UnloadAdapter
from router.api.anthropic.endpoint import CountTokens, Messages
from router.api.body_limits import BodyLimits
from router.api.chat import ChatCompletions
from router.api.completions import Completions
from router.api.duties import NODE_ROUTE, SetDuty
from router.api.endpoint import Endpoint
from router.api.errors import error_response
from router.api.execute import Execute
from router.api.middleware import with_middleware
from router.api.native import NativeConnection
from router.api.openapi import describe_api
from router.api.replies import ModelCard, ModelList, Probe, Version
from router.api.responses.endpoint import Responses
from router.api.responses.items import NO_STATE
from router.api.tokenize import Detokenize, Tokenize
from router.api.transcriptions import Transcriptions
from router.auth.keys import Keyring
from router.balance.measurements import Measurements
from router.errors import RequestError
from router.page import page_response
from router.service import Service
from router.settings import ServingSettings
from router.telemetry.record import NATIVE_ROUTE


def create_app(service: Service, keyring: Keyring, settings: ServingSettings) -> ASGIApp:
    admission, catalog = BodyLimits(settings, service.resources), service.catalog
    endpoints: dict[str, Endpoint[Any]] = {
        "/v1/chat/completions": ChatCompletions(service, admission),
        "/v1/completions": Completions(service, admission),
        "/v1/responses": Responses(service, admission),
        "/v1/messages": Messages(service, admission),
        "/v1/messages/count_tokens": CountTokens(service, admission),
        "/tokenize": Tokenize(service, admission),
        "/detokenize": Detokenize(service, admission),
        "/v1/execute": Execute(service, admission),
        "/v1/audio/transcriptions": Transcriptions(service, admission, "transcribe"),
        "/v1/audio/translations": Transcriptions(service, admission, "translate"),
        LOAD_ROUTE: LoadAdapter(service, admission),
        NODE_ROUTE: SetDuty(service, admission),
        UNLOAD_ROUTE: UnloadAdapter(service, admission),
    }
    routes: list[BaseRoute] = [Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()]
    app = FastAPI(openapi_url=None, routes=routes)
    started = int(time.time())

    def card(name: str) -> ModelCard:
        tokens = service.context_tokens(name)
        made = ModelCard(id=name, object="model", created=started, owned_by="triptych", max_model_len=tokens)
        if (adapter := catalog.adapters().get(name)) and adapter.base:
            made["parent"] = adapter.base.name
        return made

    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestError)
    async def on_error(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException) and error.status_code == 404:
            error = _no_route(path, [route.path for route in app.routes if isinstance(route, Route)])
        return error_response(error, path)

    @app.websocket(NATIVE_ROUTE)
    async def native(socket: WebSocket) -> None:
        await NativeConnection(socket, service, admission).serve()

    @app.get("/health")
    async def health() -> Probe:
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> Probe:
        service.check_ready()
        return {"status": "ready"}

    @app.get("/version")
    async def version() -> Version:
        return {"version": release()}

    @app.get("/v1/models")
    async def models() -> ModelList:
        current = catalog.current()
        older = ["@".join(entry.key) for entry in catalog.serving() if entry not in current.values()]
        return {"object": "list", "data": [card(name) for name in (*current, *older, *catalog.adapters())]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> ModelCard:
        catalog.resolve(name)
        return card(name)

    @app.get("/v1/fleet")
    async def fleet() -> Response:
        return JSONResponse(await service.describe_fleet())

    @app.get("/v1/fleet/measurements")
    async def measurements() -> list[Measurements]:
        return service.balancer.measurements()

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(describe_api(endpoints, list(catalog.current()), keyring.has_keys))

    @app.get("/docs")
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="Triptych")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await service.metrics(), media_type=MEDIA_TYPE)

    @app.get("/")
    async def page() -> Response:
        return page_response(200)

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """The endpoints need none of FastAPI's middleware, through which each token would pass."""
        is_direct = scope.get("method") == "POST" and scope["path"] in endpoints
        return (endpoints[scope["path"]] if is_direct else app)(scope, receive, send)

    guarded = with_middleware(dispatch, keyring)
    if not settings.allowed_origins:
        return guarded
    # Outermost, because a browser's preflight has no key, and a page must be able to read a 401.
    return CORSMiddleware(guarded, settings.allowed_origins, ["GET", "POST"], ["*"], expose_headers=["*"])


def _no_route(path: str, known: list[str]) -> RequestError:
    """A base URL often has one /v1 too few or too many."""
    path = path[:200]
    plain = [each for each in known if "{" not in each]
    likely = get_close_matches(path, plain, n=1, cutoff=0.7)
    hint = f"Did you mean {likely[0]}?" if likely else "/docs lists the routes."
    if path.startswith(("/v1/responses/", "/v1/conversations")):
        hint = f"Use POST /v1/responses: {NO_STATE}."
    return RequestError(f"there is no route {path!r}. {hint}", status=404, code="unknown_route")
