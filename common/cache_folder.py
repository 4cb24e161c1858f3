"""Where a host keeps what it can make again."""

import os
from functools import cache
from pathlib import Path

from blake3 import blake3


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triptych"


@cache
def code_digest() -> bytes:
    """For the key of what our own code has made."""
    return blake3(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).digest()
