"""How a request fails."""

import logging
import math
import time

log = logging.getLogger(__name__)

_WARNING_PERIOD_S = 10
_warned_s = -math.inf


class RequestError(Exception):
    """Ends one request. Its message names the cause and goes to the client."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s


def out_of_room(message: str) -> RequestError:
    """For a limit of the host's, such as on disk or open files. Unlike a full queue, it needs the operator."""
    global _warned_s
    if time.monotonic() - _warned_s > _WARNING_PERIOD_S:
        _warned_s = time.monotonic()
        log.warning("%s", message)
    return RequestError(message, status=503, code="overloaded")


def too_many_requests(limit: int) -> RequestError:
    return RequestError(f"the router is at its limit of {limit} requests", status=503, code="overloaded")


def cannot_store(error: OSError) -> RequestError:
    return out_of_room(f"the router cannot store the media: {error.strerror}")


def refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param}: {reason}", param=param)


def too_long(max_tokens: int, cause: str = "its text alone is longer than the limit") -> RequestError:
    """Clients know this error by OpenAI's words, or by Anthropic's, and then shorten the chat or try another model."""
    message = f"This model's maximum context length is {max_tokens} tokens, and the prompt is too long: {cause}"
    return RequestError(message, code="context_length_exceeded", param="messages")
