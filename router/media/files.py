"""Media on its way to a media worker. It lies in unnamed temporary files, so a long clip takes no memory."""

import asyncio
import tempfile
from dataclasses import dataclass
from typing import IO

from blake3 import blake3

from router.budget import Budget, Claim


@dataclass
class Allowance:
    """The bytes of media that one request may still bring."""

    left_bytes: int

    def check(self, size_bytes: int) -> None:
        if size_bytes > self.left_bytes:
            raise ValueError("the request's media exceeds the server's --max-media-size")


def close_later(file: IO[bytes]) -> None:
    """Freeing a large file's pages takes the kernel too long for the event loop."""
    asyncio.get_running_loop().run_in_executor(None, file.close)


class MediaFile:
    def __init__(self, allowance: Allowance, disk: Budget, claim: Claim) -> None:
        self.allowance = allowance
        self.claim = claim
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._disk = disk
        self.size_bytes = 0
        self._hash = blake3()

    def write(self, chunk: bytes) -> None:
        self.allowance.check(len(chunk))
        self.allowance.left_bytes -= len(chunk)
        self.size_bytes += len(chunk)
        self._disk.hold(self.claim, self, self.size_bytes)
        self._hash.update(chunk)
        self.file.write(chunk)

    def finish(self) -> bytes:
        """The digest of the content."""
        self.file.flush()
        return self._hash.digest()

    def close(self) -> None:
        self._disk.release(self.claim, self)
        close_later(self.file)
