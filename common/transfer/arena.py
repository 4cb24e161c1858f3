"""Pools that other processes on this host can read.

An arena is a memfd, not a file in /dev/shm: it vanishes with its last user however that one ends, and
the size of /dev/shm (64 MiB in many containers) does not limit it.
"""

import mmap
import os
import secrets
from functools import cache
from pathlib import Path

from common.rpc.rooms import ArenaHandle


@cache
def memory_domain() -> str | None:
    """A name that is equal for processes that can share memory. None where this one cannot."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}:{Path('/dev/shm').stat().st_dev}:{Path('/proc/self/ns/pid').stat().st_ino}:{os.getuid()}"
    except OSError:
        return None


def create_arena(size_bytes: int) -> tuple[mmap.mmap, ArenaHandle]:
    """Zeroed memory, committed as it is touched, that lasts as long as this process."""
    token = secrets.token_hex(16)
    descriptor = os.memfd_create(f"triptych-{token}")
    os.ftruncate(descriptor, size_bytes)
    return mmap.mmap(descriptor, size_bytes), ArenaHandle(os.getpid(), descriptor, token)


def map_arena(handle: ArenaHandle) -> memoryview:
    """A read-only view of a peer's arena. A handle that names anything else raises OSError."""
    path = Path(f"/proc/{handle.pid}/fd/{handle.descriptor}")
    if str(path.readlink()) != f"/memfd:triptych-{handle.token} (deleted)":
        raise OSError("the handle does not name a Triptych arena")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
