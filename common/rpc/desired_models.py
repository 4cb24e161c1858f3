"""Which models the fleet should have.

Every node and router holds a copy. Merging takes the later entry for each revision, in whatever order copies
meet, so all come to agree without a database or a leader.
"""

from collections.abc import Iterable
from enum import IntEnum

import msgspec

from common.identity import Adapter, ModelId

OWN_VERSION = 0
"""Of a process's own `--model`. Such an entry is never passed on, and gives way to any other."""
PRELOAD_VERSION = 1
_GONE_KEPT = 64
"""The latest unloads. A process that was cut off through more than these brings the older models back."""


class ModelState(IntEnum):
    LOADING = 0
    SERVING = 1
    GONE = 2


class ModelEntry(msgspec.Struct, frozen=True):
    model: ModelId
    version: int
    """When it was last loaded or unloaded. Of a name's serving revisions, the latest is the current one."""
    state: ModelState
    source: str
    has_tower: bool
    settings: dict[str, str] = {}
    """Those in which its child processes differ from their parents."""
    error: str | None = None
    """Why it could not be loaded."""
    branch: str | None = None
    """The registry's `revision`, which `model` has pinned. For an adapter, its commit."""
    base: ModelId | None = None
    """Set for a LoRA adapter, which the processes of this model serve."""

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.source, self.branch, self.model.revision)

    @property
    def key(self) -> tuple[str, str]:
        return self.model.name, self.model.public_revision


class DesiredModels:
    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], ModelEntry] = {}

    @property
    def shared(self) -> list[ModelEntry]:
        return [entry for entry in self.entries.values() if entry.version != OWN_VERSION]

    def get(self, model: ModelId) -> ModelEntry | None:
        """The latest entry for this name and revision. It may be for other files."""
        return self.entries.get((model.name, model.public_revision))

    def resolve_revision(self, name: str, revision: str | None) -> str | None:
        """Logs and progress show only the beginning of a commit."""
        named = (entry.key[1] for entry in self.entries.values() if str(entry.model) == f"{name}@{revision}")
        return next(named, revision)

    def latest(self, entry: ModelEntry) -> ModelEntry:
        """What has become of it. Old unloads are forgotten, so one that is no longer listed is gone."""
        return self.entries.get(entry.key) or msgspec.structs.replace(entry, state=ModelState.GONE)

    def merge(self, entries: Iterable[ModelEntry]) -> bool:
        """Whether anything changed."""
        before = dict(self.entries)
        for entry in entries:
            known = self.entries.get(entry.key)
            if known is None or (entry != known and _order(entry) > _order(known)):
                self.entries[entry.key] = entry
        gone = [entry for entry in self.entries.values() if entry.state is ModelState.GONE]
        if len(gone) > _GONE_KEPT:
            for entry in sorted(gone, key=lambda each: (each.version, each.key))[:-_GONE_KEPT]:
                del self.entries[entry.key]
        return self.entries != before


def _order(entry: ModelEntry) -> tuple[int, ModelState, bytes]:
    return entry.version, entry.state, msgspec.msgpack.encode(entry, order="deterministic")
