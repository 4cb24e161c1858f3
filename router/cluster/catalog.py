"""The desired state as this router knows it, with the tokenizer and processor of each model in it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from common.config.checkpoint import Checkpoint, fetch_as
from common.errors import StartupError
from common.identity import Adapter, ModelId
from common.rpc.desired_models import PRELOAD_VERSION, DesiredModels, ModelEntry, ModelState
from common.rpc.protocol import Models
from router.cluster.fleet import Fleet
from router.cluster.load_progress import LoadProgress, is_anywhere, load_progress
from router.errors import RequestError, refusal
from router.prompt.chat_model import ChatModel
from router.prompt.speech_model import SpeechModel
from router.resources import SharedResources
from router.settings import ServingSettings

log = logging.getLogger(__name__)

ServedModel = ChatModel | SpeechModel
T = TypeVar("T")

_TICK_S = 1


class Catalog:
    def __init__(self, fleet: Fleet, settings: ServingSettings, resources: SharedResources) -> None:
        self.desired = DesiredModels()
        self._fleet = fleet
        self._settings = settings
        self._resources = resources
        self._thread = ThreadPoolExecutor(1, "models")  # transformers' lazy imports are not thread-safe
        self._opened: dict[ModelId, asyncio.Future[ServedModel]] = {}
        self._users: Counter[ModelId] = Counter()
        self._loading_since_s: dict[int, float] = {}

    def serving(self) -> list[ModelEntry]:
        """The latest last."""
        entries = [entry for entry in self._models() if entry.state is ModelState.SERVING]
        return sorted(entries, key=lambda entry: (entry.version, entry.key))

    def current(self) -> dict[str, ModelEntry]:
        return {entry.model.name: entry for entry in self.serving()}

    def adapters(self) -> dict[str, ModelEntry]:
        """Each is served for as long as its base is. A model of the same name hides it."""
        entries = [entry for entry in self.desired.entries.values() if entry.state is ModelState.SERVING]
        bases = {entry.model for entry in entries if not entry.base}
        names = {base.name for base in bases}
        return {entry.model.name: entry for entry in entries if entry.base in bases and entry.model.name not in names}

    def resolve(self, name: str | None, revision: str | None = None) -> tuple[ModelEntry, Adapter | None]:
        """As `find`, but the name may be an adapter's."""
        entry = self.adapters().get(name) if name and revision is None else None
        if entry and entry.base:
            return self.find(entry.base.name, entry.base.public_revision), entry.adapter
        return self.find(name, revision), None

    def find(self, name: str | None, revision: str | None = None) -> ModelEntry:
        """A name may end in `@revision`. None stands for the only model."""
        current = self.current()
        if name is None and len(current) != 1:
            raise refusal("model", f"name one of the served models: {', '.join(current) or 'there is none'}")
        name = next(iter(current)) if name is None else name
        if revision is None and name not in current and "@" in name:
            name, _, revision = name.rpartition("@")
        revision = revision and self.desired.resolve_revision(name, revision)
        entry = current.get(name) if revision is None else self.desired.entries.get((name, revision))
        if entry and entry.state is ModelState.SERVING and not entry.base:
            return entry
        asked = (name if revision is None else f"{name}@{revision}")[:200]
        loading = (each.key for each in self.desired.entries.values() if each.state is ModelState.LOADING)
        if any(key[0] == name and revision in (None, key[1]) for key in loading):
            raise RequestError(f"the model {asked!r} is still loading", status=503, code="no_nodes")
        message = f"the model {asked!r} is not served here. Served: {', '.join(current | self.adapters()) or 'none'}"
        raise RequestError(message, status=404, code="model_not_found", param="model")

    @asynccontextmanager
    async def using(self, entry: ModelEntry) -> AsyncIterator[ServedModel]:
        """The nodes keep the model until the block ends, also if it is unloaded meanwhile."""
        self._users[entry.model] += 1
        try:
            try:
                model = await asyncio.shield(self.open(entry))
            except Exception as error:
                self._opened.pop(entry.model, None)  # so that the next request tries again
                message = f"this router cannot open {entry.model}: {error}"
                raise RequestError(message, status=503, code="no_nodes") from error
            yield model
        finally:
            self._users[entry.model] -= 1
            if not self._users[entry.model]:
                del self._users[entry.model]
                if self.desired.get(entry.model) != entry:
                    self._fleet.note_change()

    def open(self, entry: ModelEntry) -> asyncio.Future[ServedModel]:
        def load() -> ServedModel:
            settings = self._settings.model_copy(update={"model": entry.source, "revision": entry.model.revision})
            return self._served(fetch_as(entry.model, settings, weights=False))

        if entry.model not in self._opened:
            self._opened[entry.model] = self.in_thread(load)
            self._opened[entry.model].add_done_callback(lambda _: self._fleet.note_change())
        return self._opened[entry.model]

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def record(self, entry: ModelEntry) -> None:
        if self.desired.merge([entry]):
            self._fleet.note_change()

    def record_now(self, entry: ModelEntry, state: ModelState) -> ModelEntry:
        """As the latest of all changes."""
        version = max([time.time_ns(), *(known.version + 1 for known in self.desired.entries.values())])
        self.record(entry := replace(entry, version=version, state=state))
        return entry

    def load_progress(self, entry: ModelEntry) -> LoadProgress:
        opened = self.open(entry)
        error = opened.exception() if opened.done() else None
        cause = str(error) if isinstance(error, StartupError) else repr(error) if error else None
        return load_progress(self._fleet, entry, opened.done(), cause)

    def describe(self) -> list[dict[str, Any]]:
        described, current = [], self.current()
        for entry in self._models():
            name, revision = entry.key
            state, error = entry.state.name.lower(), entry.error
            if entry.state is ModelState.GONE:
                state = "failed" if error else "unloading" if is_anywhere(self._fleet, entry.model) else ""
            elif entry.state is ModelState.SERVING:
                error = load_progress(self._fleet, entry, True, None).error
            if state:
                facts = {"current": current.get(name) is entry, "error": error, "transcribes": self._transcribes(entry)}
                unready = self.readiness_error(entry) if entry.state is ModelState.SERVING else None
                facts["readiness_error"] = str(unready) if unready else None
                described.append({"name": name, "revision": revision, "state": state, **facts})
        return described

    def readiness_error(self, entry: ModelEntry) -> RequestError | None:
        """What the fleet lacks to serve it."""
        try:
            self._fleet.group(entry.model, entry.has_tower)
        except RequestError as error:
            return error
        return None

    def _models(self) -> list[ModelEntry]:
        return [entry for entry in self.desired.entries.values() if not entry.base]

    def _transcribes(self, entry: ModelEntry) -> bool:
        opened = self._opened.get(entry.model)
        return bool(opened and opened.done() and not opened.exception() and isinstance(opened.result(), SpeechModel))

    async def keep_in_step(self) -> None:
        """Exchange the desired state with the nodes, and see each load through, whichever router began it."""
        while True:
            changed = self._fleet.changed
            self._take_stock()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S if self._loading_since_s else None):
                    await changed.wait()

    def _take_stock(self) -> None:
        if [parent for parent in self._fleet.parents if self.desired.merge(parent.status.desired)]:
            self._fleet.note_change()
        loading = [entry for entry in self.desired.entries.values() if entry.state is ModelState.LOADING]
        self._loading_since_s = {e.version: self._loading_since_s.get(e.version, time.monotonic()) for e in loading}
        for entry in loading:
            self._conclude(entry)
        live = {entry.model: entry for entry in self._models() if entry.state is not ModelState.GONE}
        for entry in live.values():
            self.open(entry)
        self._opened = {model: opened for model, opened in self._opened.items() if model in live or self._users[model]}
        self._fleet.note_unloaded(self._users.keys() - live.keys())
        message = Models(self.desired.shared, list(dict.fromkeys([*(e.model for e in self.serving()), *self._users])))
        for parent in self._fleet.parents:
            parent.tell(message)

    def _conclude(self, entry: ModelEntry) -> None:
        found, timeout_s = self.load_progress(entry), self._settings.load_timeout_s
        error = found.error
        if entry.version != PRELOAD_VERSION and time.monotonic() - self._loading_since_s[entry.version] > timeout_s:
            error = error or f"it took longer than the router's --load-timeout-s, {found.awaited}"
        if error:
            log.warning("could not load %s: %s", entry.model, error)
            self.record(replace(entry, state=ModelState.GONE, error=error))
        elif not found.awaited:
            log.info("loaded %s", entry.model)
            self.record(replace(entry, state=ModelState.SERVING))

    def _served(self, checkpoint: Checkpoint) -> ServedModel:
        kind = SpeechModel if checkpoint.transcribes else ChatModel
        return kind(checkpoint, self._settings, self._resources)
