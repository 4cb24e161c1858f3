"""The roster as this router knows it, with the tokenizer and processor of each model in it."""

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
from common.identity import ModelId
from common.rpc.desired_models import PRELOAD_STAMP, Entry, Roster, State
from common.rpc.protocol import Models
from router.cluster.fleet import Fleet
from router.cluster.load_progress import Survey, is_anywhere, survey
from router.errors import RequestError
from router.media.resources import MediaCommons
from router.prompt.chat_model import ChatModel
from router.prompt.speech_model import SpeechModel
from router.settings import ServingSettings

log = logging.getLogger(__name__)

ServedModel = ChatModel | SpeechModel
T = TypeVar("T")

_TICK_S = 1


class Catalog:
    def __init__(self, fleet: Fleet, settings: ServingSettings) -> None:
        self.roster = Roster()
        self._fleet = fleet
        self._settings = settings
        self._media = MediaCommons(settings)
        self._thread = ThreadPoolExecutor(1, "models")  # transformers' lazy imports are not thread-safe
        self._opened: dict[ModelId, asyncio.Future[ServedModel]] = {}
        self._users: Counter[ModelId] = Counter()
        self._loading_since_s: dict[int, float] = {}

    def serving(self) -> list[Entry]:
        """The latest last."""
        entries = [entry for entry in self.roster.entries.values() if entry.state is State.SERVING]
        return sorted(entries, key=lambda entry: (entry.stamp, entry.key))

    def current(self) -> dict[str, Entry]:
        return {entry.model.name: entry for entry in self.serving()}

    def find(self, name: str, revision: str | None = None) -> Entry:
        """A name may end in `@revision`."""
        current = self.current()
        if revision is None and name not in current and "@" in name:
            name, _, revision = name.rpartition("@")
        revision = revision and self.roster.unabridged(name, revision)
        entry = current.get(name) if revision is None else self.roster.entries.get((name, revision))
        if entry and entry.state is State.SERVING:
            return entry
        asked = (name if revision is None else f"{name}@{revision}")[:200]
        loading = (each.key for each in self.roster.entries.values() if each.state is State.LOADING)
        if any(key[0] == name and revision in (None, key[1]) for key in loading):
            raise RequestError(f"the model {asked!r} is still loading", status=503, code="no_nodes")
        message = f"the model {asked!r} is not served here. Served: {', '.join(current) or 'none'}"
        raise RequestError(message, status=404, code="model_not_found", param="model")

    @asynccontextmanager
    async def using(self, entry: Entry) -> AsyncIterator[ServedModel]:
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
                if self.roster.get(entry.model) != entry:
                    self._fleet.note_change()

    def open(self, entry: Entry) -> asyncio.Future[ServedModel]:
        def load() -> ServedModel:
            settings = self._settings.model_copy(update={"model": entry.source, "revision": entry.model.revision})
            return self._served(fetch_as(entry.model, settings, weights=False))

        if entry.model not in self._opened:
            self._opened[entry.model] = self.in_thread(load)
            self._opened[entry.model].add_done_callback(lambda _: self._fleet.note_change())
        return self._opened[entry.model]

    def in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def record(self, entry: Entry) -> None:
        if self.roster.merge([entry]):
            self._fleet.note_change()

    def survey(self, entry: Entry) -> Survey:
        opened = self.open(entry)
        error = opened.exception() if opened.done() else None
        cause = str(error) if isinstance(error, StartupError) else repr(error) if error else None
        return survey(self._fleet, entry, opened.done(), cause)

    def describe(self) -> list[dict[str, Any]]:
        described, current = [], self.current()
        for (name, revision), entry in self.roster.entries.items():
            state, error = entry.state.name.lower(), entry.error
            if entry.state is State.GONE:
                state = "failed" if error else "unloading" if is_anywhere(self._fleet, entry.model) else ""
            elif entry.state is State.SERVING:
                error = survey(self._fleet, entry, True, None).error
            if state:
                facts = {"current": current.get(name) is entry, "error": error, "transcribes": self._transcribes(entry)}
                described.append({"name": name, "revision": revision, "state": state, **facts})
        return described

    def _transcribes(self, entry: Entry) -> bool:
        opened = self._opened.get(entry.model)
        return bool(opened and opened.done() and not opened.exception() and isinstance(opened.result(), SpeechModel))

    async def keep_in_step(self) -> None:
        """Exchange rosters with the nodes, and see each load through, whichever router began it."""
        while True:
            changed = self._fleet.changed
            self._take_stock()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S if self._loading_since_s else None):
                    await changed.wait()

    def _take_stock(self) -> None:
        if [host for host in self._fleet.hosts if self.roster.merge(host.status.roster)]:
            self._fleet.note_change()
        loading = [entry for entry in self.roster.entries.values() if entry.state is State.LOADING]
        self._loading_since_s = {e.stamp: self._loading_since_s.get(e.stamp, time.monotonic()) for e in loading}
        for entry in loading:
            self._conclude(entry)
        live = {entry.model: entry for entry in self.roster.entries.values() if entry.state is not State.GONE}
        for entry in live.values():
            self.open(entry)
        self._opened = {model: opened for model, opened in self._opened.items() if model in live or self._users[model]}
        message = Models(self.roster.shared, list(dict.fromkeys([*(e.model for e in self.serving()), *self._users])))
        for host in self._fleet.hosts:
            host.tell(message)

    def _conclude(self, entry: Entry) -> None:
        found, timeout_s = self.survey(entry), self._settings.load_timeout_s
        error = found.error
        if entry.stamp != PRELOAD_STAMP and time.monotonic() - self._loading_since_s[entry.stamp] > timeout_s:
            error = error or f"it took longer than the router's --load-timeout-s, {found.awaited}"
        if error:
            log.warning("could not load %s: %s", entry.model, error)
            self.record(replace(entry, state=State.GONE, error=error))
        elif not found.awaited:
            log.info("loaded %s", entry.model)
            self.record(replace(entry, state=State.SERVING))

    def _served(self, checkpoint: Checkpoint) -> ServedModel:
        kind = SpeechModel if checkpoint.transcribes else ChatModel
        return kind(checkpoint, self._settings, self._media)
