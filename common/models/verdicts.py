"""Remembers what dry runs have found, so that the nodes of a host, and later starts, need not repeat them."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import transformers
from blake3 import blake3

from common.cache_folder import cache_folder, code_digest
from common.config.checkpoint import Checkpoint

Faults = dict[str, str]


def remembered(subject: str, checkpoint: Checkpoint, run: Callable[[], Faults]) -> Faults:
    """Only a clean run is kept: a fault may come of a missing package, or of too little memory."""
    digest = blake3(msgspec.msgpack.encode((subject, transformers.__version__, code_digest())))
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
