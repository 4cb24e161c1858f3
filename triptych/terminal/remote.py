"""How a command reaches a router, and prints what that says."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import httpx
import typer

from common.api.fleet import FleetDescription
from common.api.native import Failure
from triptych.client.errors import ConnectionLostError, TriptychError

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Option(envvar="TRIPTYCH_URL", help="A router.")]
Key = Annotated[str | None, typer.Option(envvar=["TRIPTYCH_API_KEY", "TRIPTYCH_ADMIN_KEY"], help="Bearer token.")]
AdminKey = Annotated[
    str | None, typer.Option(envvar=["TRIPTYCH_ADMIN_KEY", "TRIPTYCH_API_KEY"], help="A change needs an admin key.")
]

UNWRAPPED = 10_000
"""A console's width, so that names can be copied."""

_PATIENCE_S = 10
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the characters by which a model's answer could command the terminal."""
    return _CONTROLS.sub("", text)


class Remote:
    """Every failure is a `TriptychError`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        self._http = httpx.Client(headers=self.headers)

    def fleet(self) -> FleetDescription:
        with self.request("GET", "/v1/fleet") as response:
            return FleetDescription.model_validate_json(response.read())

    def readiness_error(self) -> str | None:
        try:
            with self.request("GET", "/ready"):
                return None
        except TriptychError as error:
            return error.message

    @contextmanager
    def request(self, method: str, path: str, **content: object) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(_PATIENCE_S if method == "GET" else None, connect=_PATIENCE_S)
        try:
            with self._http.stream(method, self.url + path, timeout=timeout, **content) as response:  # type: ignore[arg-type]
                if not response.is_success:
                    response.read()
                    raise TriptychError.of_response(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConnectionLostError(f"no answer from {self.url}: {error}") from error
        except ValueError as error:
            message = f"{self.url} does not answer as a Triptych router does"
            raise TriptychError(Failure(kind="Internal", message=message)) from error
