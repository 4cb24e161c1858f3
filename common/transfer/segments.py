"""Features in POSIX shared memory, as the wire's `ShmTensorHandle` names them.

The consumer unlinks a segment when it reads it, and the producer again when its request ends.
"""

import asyncio
import os
import re
import secrets
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from common.wire import ShmTensorHandle, Tensor

_FOLDER = Path("/dev/shm")
_NAME = re.compile(r"triptych-(\d+)-[0-9a-f]{16}")
_ABANDONED_AFTER_S, _SWEEP_PERIOD_S = 60, 10


def publish(tensor: Tensor) -> ShmTensorHandle:
    """Raises OSError when /dev/shm is full, where writing through a mapping would raise SIGBUS."""
    handle = ShmTensorHandle(f"triptych-{os.getpid()}-{secrets.token_hex(8)}", tensor.shape, tensor.dtype)
    try:
        descriptor = os.open(_FOLDER / handle.shm_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(tensor.data)
    except OSError:
        discard(handle)
        raise
    return handle


def take(handle: ShmTensorHandle) -> Tensor:
    name = handle.shm_name.removeprefix("/")
    if not _NAME.fullmatch(name):
        raise ValueError("the handle does not name a Triptych segment")
    try:
        with os.fdopen(os.open(_FOLDER / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())  # any user can put a link or a pipe there
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid() or status.st_nlink > 1:
                raise ValueError("the handle does not name a Triptych segment")
            return Tensor(handle.dtype, handle.shape, file.read())
    finally:
        (_FOLDER / name).unlink(missing_ok=True)


def discard(handle: ShmTensorHandle) -> None:
    (_FOLDER / handle.shm_name).unlink(missing_ok=True)


def keep_sweeping() -> None:
    """A segment is too young to tell from a live one when its dead producer's successor starts."""
    sweep()
    asyncio.get_running_loop().call_later(_SWEEP_PERIOD_S, keep_sweeping)


def sweep(dead_pids: Collection[int] = ()) -> None:
    """Remove what crashed producers left. Unlinking cannot harm a reader that has the segment open."""
    for pid in dead_pids:
        for path in _FOLDER.glob(f"torch_{pid}_*"):  # the counters of CUDA IPC
            path.unlink(missing_ok=True)
    for path in _FOLDER.glob("triptych-*"):
        with suppress(OSError):  # taken meanwhile, or another user's
            name = _NAME.fullmatch(path.name)
            if name and (int(name[1]) in dead_pids or path.stat().st_mtime < time.time() - _ABANDONED_AFTER_S):
                path.unlink()
