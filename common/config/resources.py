"""The cores, memory and files that this process may use, also inside a container."""

import math
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    process = psutil.Process()
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(process, "cpu_affinity"):
        cores = min(cores, len(process.cpu_affinity()))
    if quota := _cgroup_limit("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])


def free_memory_bytes() -> int:
    free = [psutil.virtual_memory().available]
    for limit in _cgroup_limit("memory.max"):
        figures = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free.append(limit - int(figures["anon"]) - int(figures["shmem"]))  # the rest is mostly page cache
    return min(free)


def allow_many_files() -> None:
    """The usual 1,024 would not do for 1,000 streams or 300 nodes."""
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or the word "max"
        return []
