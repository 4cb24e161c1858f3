"""Remembers what dry runs have found, so that the nodes of a host, and later starts, need not repeat them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import transformers
from blake3 import blake3

import common
from common.cache_folder import cache_folder
from common.config.checkpoint import Checkpoint

Faults = dict[str, str]


def remembered(subject: str, checkpoint: Checkpoint, run: Callable[[], Faults]) -> Faults:
    """Only a clean run is kept: a fault may come of a missing package, or of too little memory."""
    digest = blake3(msgspec.msgpack.encode((subject, transformers.__version__, _own_code())))
    for path in sorted(checkpoint.folder.iterdir()):
        if path.suffix in (".json", ".jinja", ".py"):
            digest.update(path.read_bytes())
    mark = cache_folder() / "dry-runs" / digest.hexdigest(16)
    if mark.exists():
        return {}
    if not (faults := run()):
        with suppress(OSError):  # the folder may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return faults


@cache
def _own_code() -> bytes:
    return blake3(b"".join(path.read_bytes() for path in sorted(Path(common.__file__).parent.rglob("*.py")))).digest()
