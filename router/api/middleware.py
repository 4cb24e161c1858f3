"""What every request meets first: it gets an id, and its key is checked."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api.adapters import LOAD_ROUTE, UNLOAD_ROUTE
from router.api.duties import NODE_ROUTE
from router.api.errors import error_response
from router.api.openapi import PROBES
from router.auth.keys import Keyring
from router.errors import RequestError
from router.page import page_response
from router.telemetry import metrics
from router.telemetry.record import request_id

_ADMIN_ROUTES = LOAD_ROUTE, UNLOAD_ROUTE, NODE_ROUTE.removesuffix("{id}")


def with_middleware(app: ASGIApp, keyring: Keyring) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["state"] = {"id": request_id(headers)}

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] in ("http.response.start", "websocket.accept"):
                message["headers"] = [*message["headers"], (b"x-request-id", scope["state"]["id"].encode())]
            return send(message)

        try:
            if scope["path"] not in PROBES:
                scope["state"]["caller"] = keyring.caller(_authorization(headers), scope["client"])
            if (scope["type"] == "websocket" or scope["path"].startswith(_ADMIN_ROUTES)) and not keyring.has_keys:
                _check_origin(headers)
        except RequestError as error:
            if scope["type"] == "http" and scope["path"] == "/":  # a browser shows it, and it asks for the key
                return await page_response(401)(scope, receive, send_with_id)
            metrics.refusals.labels(error.code).inc()
            return await error_response(error, scope["path"])(scope, receive, send_with_id)
        await app(scope, receive, send_with_id)

    return guarded


def _authorization(headers: Headers) -> str:
    """Anthropic's clients have a header of their own."""
    return headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"


def _check_origin(headers: Headers) -> None:
    """Browsers let any page post or open a WebSocket to any server, which could unload its visitor's models."""
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        raise RequestError("a page from another origin may not connect", status=403, code="permission_denied")
