"""The cores, memory and files that this process may use, also inside a container."""

import ctypes
import fcntl
import math
import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_USUAL_FILES = 16_384


def usable_cores() -> int:
    process = psutil.Process()
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(process, "cpu_affinity"):
        cores = min(cores, len(process.cpu_affinity()))
    if quota := _cgroup_limit("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def shorten_openmp_spins() -> None:
    """For steps made of hundreds of parallel operations. It works only before torch is imported.

    After each operation a thread spins for milliseconds by default. If another process has taken a core, it thereby
    keeps the thread that it waits for from running, and a step takes twenty times as long.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def affinity() -> str:
    """Equal for processes of one host that run on the same cores."""
    process = psutil.Process()
    return f"{sum(1 << core for core in process.cpu_affinity()):x}" if hasattr(process, "cpu_affinity") else ""


def usable_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def free_memory_bytes() -> int:
    free = [psutil.virtual_memory().available]
    for limit in _cgroup_limit("memory.max"):
        figures = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free.append(limit - int(figures["anon"]) - int(figures["shmem"]))  # the rest is mostly page cache
    return min(free)


def release_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, such as the leavings of a model's load."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def allow_many_files() -> None:
    """The usual 1,024 would not do for 1,000 streams or 300 nodes."""
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Each time that Linux doubles a process's table of descriptors, the process pauses. So that is done now.
    last = min(_USUAL_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
    with Path(os.devnull).open("rb") as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, last))


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or the word "max"
        return []
