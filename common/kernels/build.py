"""Compiles our C files for this host on first use, so that the package itself needs no compiler."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from blake3 import blake3

from common.cache_folder import cache_folder

log = logging.getLogger(__name__)

_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC"]


class KernelsUnavailableError(Exception):
    """The native kernels cannot run this model here. The message says why."""


def load_library(name: str, defines: Sequence[str] = (), mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    source = Path(__file__).with_name(name)
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines]
    cache = cache_folder()
    try:
        # The compiler's macros name its version and this processor's features, so hosts can share a cache.
        macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
        code = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
        digest = blake3(code + macros + shlex.join(command).encode()).hexdigest(12)
        stem = f"{source.stem}-{digest}"
        library = _intact(cache, stem) or _build([*command, "-shared", str(source)], cache, stem)
        return ctypes.CDLL(str(library), mode)
    except OSError as error:
        raise KernelsUnavailableError(f"they could not be built: {error}") from error


def _intact(cache: Path, stem: str) -> Path | None:
    """Loading a library that was cut short kills the process, so each is named after its content."""
    libraries = list(cache.glob(f"{stem}-*.so"))
    intact = next((library for library in libraries if library.name == _name(stem, library)), None)
    if libraries and not intact:
        log.warning("%s is damaged, and is built again", libraries[0])
    return intact


def _build(command: list[str], cache: Path, stem: str) -> Path:
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, stem)
        _run([*command, "-o", str(built), "-lm"])
        return built.replace(cache / _name(stem, built))


def _name(stem: str, library: Path) -> str:
    return f"{stem}-{blake3(library.read_bytes()).hexdigest(8)}.so"


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise OSError(f"{command[0]} failed: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout
