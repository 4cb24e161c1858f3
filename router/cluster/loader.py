"""`LoadModel` and `UnloadModel`: each changes the desired state, then follows the fleet's progress."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from common.api.native import Progress
from common.config.checkpoint import fetch_checkpoint
from common.config.registry import Revision, read_registry, serves_own_model
from common.errors import StartupError
from common.identity import ModelId
from common.rpc.desired_models import OWN_VERSION, PRELOAD_VERSION, ModelEntry, ModelState
from router.cluster.catalog import Catalog
from router.cluster.fleet import Fleet
from router.cluster.load_progress import is_anywhere, missing_stages
from router.errors import RequestError
from router.settings import ServingSettings

ProgressStream = AsyncGenerator[Progress | None, None]
"""It yields None once the request is accepted."""


class Loader:
    def __init__(self, catalog: Catalog, fleet: Fleet, settings: ServingSettings) -> None:
        self._catalog = catalog
        self._fleet = fleet
        self._settings = settings
        self._own: ModelEntry | None = None
        self._followers: Counter[tuple[str, str]] = Counter()
        self._begun: dict[tuple[str, str], ModelEntry] = {}

    async def start(self) -> None:
        """Enter `--model`, and what the registry loads at start. What the nodes know of them will prevail."""
        settings, entries = self._settings, []
        if serves_own_model(settings):
            checkpoint = fetch_checkpoint(settings, weights=False)
            self._own = ModelEntry(checkpoint.id, OWN_VERSION, ModelState.SERVING, settings.model, checkpoint.has_tower)
            entries.append(self._own)
        for name, model in read_registry(settings.registry).items():
            if model.load:
                entry = self._describe(name, model.default_label, model.revisions[model.default_label])
                entries.append(replace(entry, version=PRELOAD_VERSION))
        for entry in entries:
            await self._catalog.open(entry)
        self._catalog.desired.merge(entries)

    def describe(self) -> dict[str, Any]:
        try:
            models = read_registry(self._settings.registry).items()
        except StartupError as error:
            return {"registry": [], "registry_error": str(error)}
        listed = [{"name": name, "revisions": list(m.revisions), "default": m.default_label} for name, m in models]
        return {"registry": listed, "registry_error": None}

    async def load(self, name: str, label: str | None) -> ProgressStream:
        """Closing this before its end takes the load back, unless another client of this router awaits it too."""
        label, revision = self._look_up(name, self._catalog.desired.resolve_revision(name, label))
        entry = self._catalog.desired.entries.get((name, label))
        if entry and entry.state is not ModelState.GONE and revision and not _is_as_listed(entry, revision):
            message = f"{name}@{label} was loaded as the registry had it before; unload it, or name a new revision"
            raise RequestError(message)
        yield None
        with self._following((name, label)):
            entry = self._catalog.desired.entries.get((name, label))
            if entry is None or entry.state is ModelState.GONE:
                yield Progress(done=0, total=1 + len(self._fleet.parents), message=f"looking up {name}@{label}")
                entry = await self._begin(name, label, revision)
            told = None
            while (latest := self._catalog.desired.latest(entry)).state is ModelState.LOADING:
                changed, found = self._fleet.changed, self._catalog.load_progress(latest)
                if found.awaited and found != told:
                    told = found
                    yield Progress(done=found.done, total=found.total, message=found.awaited)
                await changed.wait()
        if latest.state is ModelState.GONE:
            await self._until_gone(latest)
            raise _failure(f"could not load {latest.model}: {latest.error or 'it was unloaded meanwhile'}")
        await self._check_serves(latest)
        latest = self._catalog.find(name, label)
        if self._catalog.current()[name] is not latest:
            self._catalog.record_now(latest, ModelState.SERVING)  # which makes it the current one
        total = self._catalog.load_progress(latest).total
        yield Progress(done=total, total=total, message=f"{latest.model} is serving")

    async def unload(self, name: str, label: str | None) -> ProgressStream:
        """This also stops a load, and clears the report of a failed one."""
        entry = self._catalog.desired.entries.get((name, self._catalog.desired.resolve_revision(name, label) or ""))
        entry = (
            entry if entry and (entry.state is ModelState.LOADING or entry.error) else self._catalog.find(name, label)
        )
        entry = self._catalog.record_now(replace(entry, error=None), ModelState.GONE)
        yield None
        await self._until_gone(entry)

    @contextmanager
    def _following(self, key: tuple[str, str]) -> Iterator[None]:
        self._followers[key] += 1
        try:
            yield
        finally:
            self._followers -= Counter([key])
            begun = None if key in self._followers else self._begun.pop(key, None)
            if begun and self._catalog.desired.latest(begun) == begun:
                self._catalog.record(replace(begun, state=ModelState.GONE))

    async def _check_serves(self, entry: ModelEntry) -> None:
        """A revision whose processes have died since its load must not become the current one."""
        try:
            await self._fleet.wait_for_group(entry.model, needs_encoder=False)
        except RequestError as error:
            raise _failure(f"{entry.model} is loaded, but cannot answer: {error}") from error

    def _look_up(self, name: str, label: str | None) -> tuple[str, Revision | None]:
        """No revision stands for the router's own `--model`, or for one that is serving and needs no registry."""
        try:
            registry = read_registry(self._settings.registry)
        except StartupError as error:
            if label and (name, label) in [entry.key for entry in self._catalog.serving()]:
                return label, None
            raise _failure(str(error)) from error
        if name in registry and (known := label or registry[name].default_label) in registry[name].revisions:
            return known, registry[name].revisions[known]
        if self._own and self._own.key in [(name, label), (name, label or self._own.model.revision)]:
            return self._own.model.revision, None
        listed = ", ".join(f"{known}@{each}" for known, model in registry.items() for each in model.revisions)
        asked = f"{name}@{label}" if label else name
        message = f"{asked[:200]!r} is not in the registry, which has: {listed or 'nothing'}"
        if not self._settings.registry:
            message = f"{asked[:200]!r} cannot be loaded: the router was started without --registry or [models]"
        raise RequestError(message, status=404, code="model_not_found")

    async def _begin(self, name: str, label: str, revision: Revision | None) -> ModelEntry:
        try:
            entry = (
                await self._catalog.in_thread(partial(self._describe, name, label, revision)) if revision else self._own
            )
        except StartupError as error:
            raise _failure(f"could not load {name}@{label}: {error}") from error
        assert entry
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.node_wait_s):
                while missing_stages(self._fleet, entry.has_tower):
                    await self._fleet.changed.wait()
        if missing := missing_stages(self._fleet, entry.has_tower):
            raise _failure(f"could not load {entry.model}: the fleet has no {' or '.join(missing)} node")
        meanwhile = self._catalog.desired.get(entry.model)
        if meanwhile is None or meanwhile.state is ModelState.GONE:
            self._begun[entry.key] = self._catalog.record_now(entry, ModelState.LOADING)
        return entry

    def _describe(self, name: str, label: str, revision: Revision) -> ModelEntry:
        """This pins a branch to its commit, so that a node which joins later gets the same files."""
        settings = self._settings.model_copy(update={"model": revision.source, "revision": revision.revision})
        checkpoint = fetch_checkpoint(settings, weights=False)
        model = ModelId(name, checkpoint.id.revision, label)
        entry = ModelEntry(
            model, OWN_VERSION, ModelState.LOADING, revision.source, checkpoint.has_tower, revision.node_settings
        )
        return replace(entry, branch=revision.revision)

    async def _until_gone(self, entry: ModelEntry) -> None:
        """Nodes bound this wait with their --drain-timeout-s."""
        while is_anywhere(self._fleet, entry.model):
            if self._catalog.desired.latest(entry).state is not ModelState.GONE:
                raise RequestError(f"{entry.model} was loaded again meanwhile", status=409, code="cancelled")
            await self._fleet.changed.wait()


def _is_as_listed(entry: ModelEntry, revision: Revision) -> bool:
    return (entry.source, entry.branch, entry.settings) == (revision.source, revision.revision, revision.node_settings)


def _failure(message: str) -> RequestError:
    return RequestError(message, status=500, code="load_failed")
