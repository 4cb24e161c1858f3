"""Gets the bytes behind a media URL."""

import asyncio
import base64
import binascii
from contextlib import aclosing
from dataclasses import dataclass
from http.cookiejar import DefaultCookiePolicy
from urllib.parse import unquote

import httpx

_MAX_REDIRECTS = 5


@dataclass
class Allowance:
    """The bytes that one request may still download."""

    left_bytes: int


class Downloader:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        # Compression is refused, because a small body could inflate past the limit in one chunk.
        headers = {"User-Agent": "triptych", "Accept-Encoding": "identity"}
        self._http = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=256))
        self._http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # requests share nothing

    async def get(self, url: str, allowance: Allowance) -> bytes:
        """Raises ValueError with the cause."""
        if url[:5].lower() == "data:":
            return await asyncio.to_thread(_read_data_url, url)
        if not url[:8].lower().startswith(("http://", "https://")):
            raise ValueError("the URL must start with data:, http:// or https://")
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._download(url, allowance)
        except TimeoutError:
            raise ValueError(f"the download took more than {self._timeout_s:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ExceptionGroup) as error:
            raise ValueError(f"the download failed: {str(error) or type(error).__name__}") from error

    async def _download(self, url: str, allowance: Allowance) -> bytes:
        request = self._http.build_request("GET", url)
        for _ in range(_MAX_REDIRECTS + 1):  # httpx would read each redirect's body, however long
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await _read_body(response, allowance)
                request = response.next_request
        raise ValueError(f"the URL redirects more than {_MAX_REDIRECTS} times")


async def _read_body(response: httpx.Response, allowance: Allowance) -> bytes:
    if not response.is_success:
        raise ValueError(f"the URL answered with status {response.status_code}")
    chunks = []
    async for chunk in response.aiter_raw():
        allowance.left_bytes -= len(chunk)
        if allowance.left_bytes < 0:
            raise ValueError("the request's downloads exceed the server's --max-body-size")
        chunks.append(chunk)
    return b"".join(chunks)


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise ValueError("a data URL must have the form data:TYPE;base64,DATA")
    try:
        return base64.urlsafe_b64decode(unquote(payload) + "==")
    except (binascii.Error, ValueError) as error:
        raise ValueError(f"the data URL is not valid base64: {error}") from error
