"""Errors in OpenAI's shape, in Anthropic's, and in the native one."""

import errno
import logging

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from common.api.native import Failure, error_kind
from common.errors import without_values
from router.api.anthropic.replies import AnthropicErrorBody
from router.api.replies import ErrorBody
from router.errors import RequestError, out_of_room
from router.telemetry.record import current_record

log = logging.getLogger(__name__)

# OpenAI's clients would try again: with the whole deadline, and be late, or with a request that crashes nodes.
_FINAL = ("deadline_unmeetable", "crashes_nodes")
_MAX_LISTED = 20_000  # pydantic can only list all its errors at once
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def as_request_error(cause: Exception) -> RequestError:
    """Every failure that a client is told of passes here, and so into its request's record."""
    error = _explained(cause)
    current_record().fail(error)
    return error


def _explained(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return out_of_room(f"the router cannot open a file or socket: {error.strerror}")
    if isinstance(error, ValidationError) and error.error_count() > _MAX_LISTED:
        return RequestError(f"the body has {error.error_count():,} unknown fields or invalid values")
    if isinstance(error, ValidationError):
        problems = error.errors(include_input=False, include_url=False)
        problem = max(problems, key=lambda each: len(each["loc"]))  # of a union, the member that fitted best
        steps = (
            step
            for step in problem["loc"]
            if not str(step).startswith(("list[", "constrained-", "dict[", "json[", "literal[", "function-"))
        )
        param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")[:200]
        cause = _cause(problem)[:400]
        return RequestError(f"{param}: {cause}" if param else cause, param=param or None)
    log.error("unforeseen error: %s", without_values(error), extra=current_record().about())
    return RequestError(f"internal error in the router: {type(error).__name__}", status=500)


def _cause(problem: ErrorDetails) -> str:
    if problem["type"] == "extra_forbidden":
        return "this parameter is not supported"
    if problem["type"] == "union_tag_invalid":
        return "the type {tag!r:.80} is not supported, only {expected_tags}".format(**problem["ctx"])
    return problem["msg"].removeprefix("Value error, ")


def error_body(error: RequestError) -> ErrorBody:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error_body(error: RequestError) -> AnthropicErrorBody:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    body: AnthropicErrorBody = {"type": "error", "error": {"type": kind, "message": str(error)}}
    if error.code:
        body["error"]["details"] = {"error_code": error.code}
    return body


def is_anthropic(path: str) -> bool:
    return "/v1/messages" in path  # its clients add /v1, also to a base URL that has it


def error_response(cause: Exception, path: str) -> JSONResponse:
    error = as_request_error(cause)
    headers = dict(cause.headers or {}) if isinstance(cause, HTTPException) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.status in (429, 503):
        headers["Retry-After"] = str(error.retry_after_s)
    if error.code in _FINAL:
        headers["X-Should-Retry"] = "false"
    if error.code == "draining" or error.status == 408:
        headers["Connection"] = "close"  # so that the next try reaches another router, or the trickle ends
    return JSONResponse(anthropic_error_body(error) if is_anthropic(path) else error_body(error), error.status, headers)


def as_failure(cause: Exception) -> Failure:
    error = as_request_error(cause)
    kind = error_kind(error.status, error.code)
    wait_s = error.retry_after_s if kind in ("RateLimited", "Overloaded") else None
    return Failure(kind=kind, message=str(error), retry_after_s=wait_s)
