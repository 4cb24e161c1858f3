"""Media on its way to a media worker. It lies in unnamed temporary files, so a long clip takes no memory."""

import tempfile
from dataclasses import dataclass

from blake3 import blake3

from router.errors import RequestError


@dataclass
class Allowance:
    """The bytes of media that one request may still bring."""

    left_bytes: int

    def check(self, size_bytes: int) -> None:
        if size_bytes > self.left_bytes:
            raise ValueError("the request's media exceeds the server's --max-media-size")


def no_room(error: OSError) -> RequestError:
    return RequestError(f"the router cannot store the media: {error.strerror}", status=503, code="overloaded")


class MediaFile:
    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self._hash = blake3()

    def write(self, chunk: bytes) -> None:
        self.allowance.check(len(chunk))
        self.allowance.left_bytes -= len(chunk)
        self._hash.update(chunk)
        self.file.write(chunk)

    def finish(self) -> bytes:
        """The digest of the content."""
        self.file.flush()
        return self._hash.digest()

    def close(self) -> None:
        self.file.close()
