"""Gets the bytes behind a media URL."""

import asyncio
import base64
import binascii
import os
import re
import socket
from collections.abc import Sequence
from contextlib import aclosing, suppress
from http.cookiejar import DefaultCookiePolicy
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import httpx

from common.api.fields import SplitText
from common.fair_semaphore import FairSemaphore
from router.media.destinations import Destinations
from router.media.files import MediaFile
from router.media.local_files import open_local

_MAX_REDIRECTS = 5
_READ_BYTES = 1 << 20
_MIN_BYTES_PER_S = 256 << 10
# The type's parameters may hold commas, as in `codecs=vp8,opus`, or a file's name.
_DATA_HEADER = re.compile(r"data:.{0,4000}?; ?base64,", re.IGNORECASE)
_CONNECTIONS, _DECODERS = 256, 4
_PARTS_PER_TURN = 8  # about a millisecond of the event loop


class Downloader:
    def __init__(self, timeout_s: float, destinations: Destinations, folders: Sequence[Path] = ()) -> None:
        self._folders = folders
        self._destinations = destinations
        self._timeout_s = timeout_s
        self._connections, self._decoders = FairSemaphore(_CONNECTIONS), FairSemaphore(_DECODERS)
        # Compression is refused, because a small body could inflate past the limit in one chunk.
        headers = {"User-Agent": "triptych", "Accept-Encoding": "identity"}
        self._http = httpx.AsyncClient(
            headers=headers, timeout=None, limits=httpx.Limits(max_connections=None, max_keepalive_connections=20)
        )
        self._http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # requests share nothing

    async def get(self, url: SplitText, into: MediaFile) -> None:
        """Raises ValueError with the cause."""
        first, tenant = url.parts[0], into.claim.tenant
        if first[:5].lower() == "data:":
            async with self._decoders.place(tenant):
                return await _read_data_url(url, into)
        if not first[:8].lower().startswith(("http://", "https://", "file:")):
            raise ValueError("the URL must start with data:, http:// or https://")
        if len(url.parts) > 1:
            raise ValueError("the URL is too long")
        if first[:5].lower() == "file:":
            async with self._decoders.place(tenant):
                return await self._read_local(first, into)
        try:
            async with self._connections.place(tenant), asyncio.timeout(self._timeout_s) as limit:
                await self._download(first, into, limit)
        except TimeoutError:
            limits = f"stalled for {self._timeout_s:g} s, or fell that far behind {_MIN_BYTES_PER_S >> 10} KiB/s"
            raise ValueError(f"the download {limits} (the server's --media-timeout-s)") from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ExceptionGroup) as error:
            socket.socket().close()  # raises OSError if the cause is that we have no descriptor left
            raise ValueError(f"the download failed: {str(error) or type(error).__name__}") from error

    async def _read_local(self, url: str, into: MediaFile) -> None:
        """It is copied, so that what is decoded is what was hashed."""
        with await asyncio.to_thread(open_local, url, self._folders) as file:
            into.allowance.check(os.fstat(file.fileno()).st_size)
            while chunk := await asyncio.to_thread(file.read, _READ_BYTES):
                into.write(chunk)

    async def _download(self, url: str, into: MediaFile, limit: asyncio.Timeout) -> None:
        request = self._http.build_request("GET", url)
        for _ in range(_MAX_REDIRECTS + 1):  # httpx would read each redirect's body, however long
            await self._guard(request)
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await self._read_body(response, into, limit)
                request = response.next_request
        raise ValueError(f"the URL redirects more than {_MAX_REDIRECTS} times")

    async def _guard(self, request: httpx.Request) -> None:
        """Checks the name's addresses before any is dialled, and the one connected to: the answer may have changed."""
        host, dialled = request.url.raw_host.decode(), ""
        self._destinations.check_host(host)
        with suppress(OSError, UnicodeError):  # the operator's proxy may know it
            for entry in await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM):
                self._destinations.check_address(str(entry[4][0]))

        async def trace(event: str, info: dict[str, Any]) -> None:
            nonlocal dialled
            if event == "connection.connect_tcp.started":
                dialled = info["host"]
            elif event == "connection.connect_tcp.complete" and dialled == host:  # else it is that proxy
                try:
                    self._destinations.check_address(info["return_value"].get_extra_info("server_addr")[0])
                except ValueError:
                    await info["return_value"].aclose()
                    raise

        request.extensions = {**request.extensions, "trace": trace}

    async def _read_body(self, response: httpx.Response, into: MediaFile, limit: asyncio.Timeout) -> None:
        if not response.is_success:
            raise ValueError(f"the URL answered with status {response.status_code}")
        if response.headers.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
            raise ValueError("the URL answered with a compressed Content-Encoding, though none was accepted")
        into.allowance.check(int(response.headers.get("content-length", 0)))
        loop = asyncio.get_running_loop()
        async for chunk in response.aiter_raw():
            into.write(chunk)
            # Bytes buy time, so a large file may take long, and a trickle may not.
            earned = (limit.when() or 0) + len(chunk) / _MIN_BYTES_PER_S
            limit.reschedule(min(earned, loop.time() + self._timeout_s))


async def _read_data_url(url: SplitText, into: MediaFile) -> None:
    if not (header := _DATA_HEADER.match(url.parts[0])):
        raise ValueError("a data URL must have the form data:TYPE;base64,DATA")
    quoted, rest = "", b""  # the beginnings of a %-escape and of a group of four
    for number, part in enumerate([url.parts[0][header.end() :], *url.parts[1:]], start=1):
        is_last, quoted = number == len(url.parts), quoted + part
        end = len(quoted) if is_last or "%" not in quoted[-2:] else quoted.find("%", -2)
        text, quoted = rest + unquote_to_bytes(quoted[:end]).translate(None, b" \t\r\n="), quoted[end:]
        whole = len(text) if is_last else len(text) // 4 * 4
        try:
            data = base64.b64decode(text[:whole] + b"=" * (-whole % 4), altchars=b"-_", validate=True)
        except binascii.Error as error:
            raise ValueError(f"the data is not valid base64: {error}") from error
        into.write(data)
        rest = text[whole:]
        if number % _PARTS_PER_TURN == 0:
            await asyncio.sleep(0)
