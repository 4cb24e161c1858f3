"""How a client's request fails."""

from typing import Self

import httpx

from common.api.native import Failure, error_kind


class TriptychError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(f"{failure.kind}: {failure.message}")
        self.kind = failure.kind
        self.message = failure.message
        self.retry_after_s = failure.retry_after_s

    @classmethod
    def of_response(cls, response: httpx.Response) -> Self:
        wait = response.headers.get("retry-after", "")
        try:
            error = response.json()["error"]
            kind, message = error_kind(response.status_code, error["code"]), error["message"]
        except (ValueError, LookupError, TypeError):  # a proxy's, or another server's
            kind, message = "Internal", f"the server answered with status {response.status_code}"
        return cls(Failure(kind=kind, message=message, retry_after_s=int(wait) if wait.isdecimal() else None))


class ConnectionLostError(TriptychError):
    """The router cannot be reached. It cancels whatever the connection had open."""

    def __init__(self, message: str) -> None:
        super().__init__(Failure(kind="Internal", message=message))
