"""Keeps packed weights in files, so that a host's nodes share one copy, and a later start packs nothing.

A file is named after all that shapes it and after its own content, so one that is stale or damaged is not used.
"""

import errno
import fcntl
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import transformers
from blake3 import blake3

from common.cache_folder import cache_folder, code_digest
from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.kernels.native import Kernels
from common.kernels.store import FilledStore, FillingStore, WeightStore
from common.models.weights import Weights

log = logging.getLogger(__name__)

_UNFINISHED = "unfinished"
_SPARE_DISK_BYTES = 1 << 30
_POLL_S, _STALLED_S = 0.02, 60
_READ_BYTES = 1 << 20
_WRITABLE = 0o222


@contextmanager
def cached_weights(part: str, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> Iterator[None]:
    """What the kernels pack meanwhile comes from the cache, or goes there."""
    kernels = compute.kernels
    if not kernels or not compute.weight_cache_bytes or weights.are_dummy or sys.platform != "linux":
        yield
        return
    folder, key = cache_folder() / "weights", _key(part, checkpoint, weights, compute, kernels)
    with ExitStack() as stack:
        try:
            kernels.store = stack.enter_context(_opened(folder, key, compute))
        except OSError as error:
            _go_without(compute, error)
        try:
            yield
        finally:
            kernels.store = WeightStore()


def mapped_weight_bytes() -> int:
    """Of the files that nodes are serving from. The system counts their pages as free memory."""
    total_bytes = 0
    for path in (cache_folder() / "weights").glob("*-*"):
        with suppress(OSError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                total_bytes += os.fstat(file.fileno()).st_size
    return total_bytes


def _mark_as_mapped(file: BinaryIO) -> None:
    """Each mapping has a copy of the descriptor, so the lock lasts as long as they do."""
    with suppress(OSError):  # the file system may have no locks
        fcntl.flock(file, fcntl.LOCK_SH)


@contextmanager
def _opened(folder: Path, key: str, compute: Compute) -> Iterator[WeightStore]:
    folder.mkdir(parents=True, exist_ok=True)
    if not (file := _open_intact(folder, key)):
        with _filling_alone(folder):
            if not (file := _open_intact(folder, key)):  # another node may have made it meanwhile
                with _filling(folder, key, compute) as store:
                    yield store
                return
    with file:
        _mark_as_mapped(file)
        yield FilledStore(file.fileno())


@contextmanager
def _filling(folder: Path, key: str, compute: Compute) -> Iterator[WeightStore]:
    path = folder / _UNFINISHED
    path.unlink(missing_ok=True)
    try:
        with path.open("xb+") as file:
            _mark_as_mapped(file)
            store = FillingStore(file.fileno(), partial(_make_room, folder, compute.weight_cache_bytes))
            yield store
            try:
                if store.failure:
                    raise store.failure
                file.truncate(store.used_bytes)
                path.chmod(path.stat().st_mode & ~_WRITABLE)  # a write would reach the nodes that have mapped it
                path.rename(folder / f"{key}-{_digest(file)}")
            except OSError as error:
                _go_without(compute, error)
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _filling_alone(folder: Path) -> Iterator[None]:
    """Waits for another process that fills a file, unless that has stalled."""
    descriptor, since_s = os.open(folder, os.O_RDONLY), time.time()
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            with suppress(FileNotFoundError):
                since_s = max(since_s, (folder / _UNFINISHED).stat().st_mtime)
            if time.time() - since_s > _STALLED_S:
                raise TimeoutError(f"another process has kept {folder} locked")
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)


def _open_intact(folder: Path, key: str) -> BinaryIO | None:
    for path in folder.glob(f"{key}-*"):
        with suppress(FileNotFoundError):  # another node has just evicted it
            file = path.open("rb")
            if path.name == f"{key}-{_digest(file)}":
                with suppress(OSError):  # the folder may be read-only
                    os.utime(path)
                return file
            file.close()
            log.warning("%s is damaged, and is built again", path)
            path.unlink()
    return None


def _make_room(folder: Path, limit_bytes: int, size_bytes: int) -> None:
    """For the unfinished file to have this size. Nodes that have mapped an evicted file keep it until they end."""
    if size_bytes > limit_bytes:
        raise OSError(errno.EFBIG, "they exceed --weight-cache-size")
    if shutil.disk_usage(folder).free + (folder / _UNFINISHED).stat().st_size - size_bytes < _SPARE_DISK_BYTES:
        raise OSError(errno.ENOSPC, f"{folder} has too little room")
    files = [(path.stat(), path) for path in folder.glob("*-*")]
    for status, path in sorted(files, key=lambda each: each[0].st_mtime, reverse=True):
        size_bytes += status.st_size
        if size_bytes > limit_bytes:
            path.unlink(missing_ok=True)


def _key(part: str, checkpoint: Checkpoint, weights: Weights, compute: Compute, kernels: Kernels) -> str:
    """The weights' digest only samples them, so their files' times count too.

    A model's own code may hold its layers in another order than transformers does.
    """
    statuses = [path.stat() for path in checkpoint.weight_paths]
    files = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
    model = checkpoint.id.revision, checkpoint.architecture, checkpoint.trusts_code, weights.digest, files
    layout = compute.precision, compute.int8, compute.int8 and kernels.library.weight_offset()
    return blake3(msgspec.msgpack.encode((part, model, layout, code_digest(), transformers.__version__))).hexdigest(16)


def _digest(file: BinaryIO) -> str:
    """It is read and not mapped, so that rows that are never used do not count as this process's memory."""
    digest, buffer = blake3(), bytearray(_READ_BYTES)
    at = 0
    while count := os.preadv(file.fileno(), [buffer], at):
        digest.update(memoryview(buffer)[:count])
        at += count
    return digest.hexdigest(16)


def _go_without(compute: Compute, error: OSError) -> None:
    compute.fall_back(f"weights that no other node shares, since they could not be cached: {error}")
