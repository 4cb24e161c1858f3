"""How a request fails."""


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


def too_long(message: str) -> RequestError:
    return RequestError(message, code="context_length_exceeded", param="messages")
