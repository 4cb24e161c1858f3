"""How a request fails."""


class RequestError(Exception):
    """Ends one request. Its message names the cause and goes to the client."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def too_long(message: str) -> RequestError:
    return RequestError(message, code="context_length_exceeded", param="messages")
