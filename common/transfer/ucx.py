"""Puts ucx_send.c in the place of UCX's function, where that is needed. That file describes the fault."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from common.kernels.build import KernelsUnavailableError, load_library

# Known: 1.23.0, which NIXL 1.5 ships, aborts, and UCX's source had the same path in 2018. We know of no fix.
# Assumed: every version between has the fault. A later one is left alone and reported, as its function may differ.
_LAST_CHECKED = 1, 23
_PROBE_TIMEOUT_S = 60
_PROBE = """
import ctypes, sys
version = ctypes.CDLL(sys.argv[1]).ucp_get_version_string
version.restype = ctypes.c_char_p
print("version", version().decode())
"""


@dataclass(frozen=True)
class UcxPatch:
    """What became of the replacement. Both are None where it cannot matter."""

    workaround: str | None = None
    fallback: str | None = None


@cache
def survive_dead_readers() -> UcxPatch:
    """Call this after NIXL is imported, and before the process makes its first agent."""
    if not may_use_tcp(os.environ.get("UCX_TLS", "all")):
        return UcxPatch()
    try:
        plugin = _find_plugin()
        version = _ucx_version(plugin)
    except (OSError, subprocess.SubprocessError) as error:
        return _unpatched("UCX", f"its version is unknown: {error}")
    if tuple(map(int, version.split(".")[:2])) > _LAST_CHECKED:
        return _unpatched(f"UCX {version}", "it is newer than the replacement was checked with")
    if plugin.resolve() in _loaded_files():
        return _unpatched(f"UCX {version}", "it was loaded before the replacement")
    try:
        ours = load_library("ucx_send.c", ["-fno-openmp"], ctypes.RTLD_GLOBAL)
    except KernelsUnavailableError as error:
        return _unpatched(f"UCX {version}", f"the replacement could not be built: {error.__cause__}")
    if _send_address(ctypes.CDLL(None)) != _send_address(ours):  # the first global definition is the one that binds
        return _unpatched(f"UCX {version}", "another UCX in this process takes precedence over the replacement")
    return UcxPatch(workaround=f"a replacement for UCX {version}'s TCP send, to outlive a peer that dies in a read")


def may_use_tcp(ucx_tls: str) -> bool:
    """An RDMA device does not rule TCP out: a peer may have none."""
    names = ucx_tls.removeprefix("^").split(",")
    if ucx_tls.startswith("^"):
        return "tcp" not in names
    return any(name == "all" or "tcp" in name for name in names)


def _unpatched(ucx: str, reason: str) -> UcxPatch:
    return UcxPatch(fallback=f"{ucx} unpatched, so a peer that dies in a read over TCP can end this node: {reason}")


def _loaded_files() -> set[Path]:
    """psutil's `memory_maps` would also count every region's pages, which is slow beside a model."""
    return set(map(Path, set(re.findall(r" (/.*)", Path("/proc/self/maps").read_text()))))


def _find_plugin() -> Path:
    """Where NIXL looks for it."""
    folders = [os.environ["NIXL_PLUGIN_DIR"]] if "NIXL_PLUGIN_DIR" in os.environ else []
    folders += [str(path.parent / "plugins") for path in _loaded_files() if path.name.startswith("libnixl.so")]
    if not folders:
        raise OSError("NIXL's plugins were not found")
    return Path(folders[0], "libplugin_UCX.so")


def _ucx_version(plugin: Path) -> str:
    """Asked in another process: to load UCX here would bind its own function for good."""
    command = [sys.executable, "-I", "-S", "-c", _PROBE, str(plugin)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_S)
    if not (found := re.search(r"^version (\d+\.\d+\S*)$", result.stdout, re.MULTILINE)):  # UCX logs there too
        raise OSError(result.stderr.strip().rpartition("\n")[2])
    return found[1]


def _send_address(library: ctypes.CDLL) -> int | None:
    return ctypes.cast(library.ucs_socket_send_nb, ctypes.c_void_p).value
