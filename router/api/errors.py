"""Errors in OpenAI's shape."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from router.errors import RequestError

log = logging.getLogger(__name__)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    if isinstance(error, ValidationError):
        problem = error.errors(include_input=False, include_url=False)[0]
        param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in problem["loc"]).lstrip(".")[:200]
        cause = "this parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"][:400]
        return RequestError(f"{param}: {cause}" if param else cause, param=param or None)
    log.error("a request failed", exc_info=error)
    return RequestError(f"internal error in the router: {type(error).__name__}", status=500)


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(cause: Exception) -> JSONResponse:
    error = as_request_error(cause)
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return JSONResponse(error_body(error), error.status, headers)
