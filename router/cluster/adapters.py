"""Loads and unloads LoRA adapters. One is an entry of the desired state that needs no process of its own."""

import asyncio
import logging
import secrets
from contextlib import suppress

from common.config.lora import describe_adapter
from common.errors import StartupError
from common.identity import Adapter, ModelId
from common.rpc import protocol
from common.rpc.desired_models import PRELOAD_VERSION, ModelEntry, ModelState
from common.rpc.protocol import AttemptMessage
from common.scheduling.sampling_params import Logprobs
from router.cluster.catalog import Catalog
from router.cluster.fleet import Fleet
from router.cluster.groups import NodeGroup
from router.cluster.node import Node
from router.errors import RequestError, refusal
from router.settings import ServingSettings

log = logging.getLogger(__name__)

MAX_ADAPTERS = 128
"""Every status of a node lists them all."""
_LABEL = "lora"


class AdapterLoader:
    def __init__(self, catalog: Catalog, fleet: Fleet, settings: ServingSettings) -> None:
        self._catalog = catalog
        self._fleet = fleet
        self._settings = settings
        self._lock = asyncio.Lock()
        self._preloaded: dict[str, ModelEntry] = {}

    def start(self) -> None:
        """Enter `--lora-modules`, for the router's first model."""
        base = next(iter(self._catalog.desired.entries.values()), None)
        for name, _, source in (each.partition("=") for each in self._settings.lora_modules):
            if base is None or name == base.model.name:
                raise StartupError("--lora-modules needs a --model, and names that are not the model's")
            self._preloaded[name] = _entry(name, describe_adapter(source), base.model)
            self._catalog.record(self._preloaded[name])

    async def try_preloaded(self) -> None:
        """Once their base has nodes, these take the place of what the fleet has under their names, if they load."""
        for name, entry in self._preloaded.items():
            assert entry.base
            while not self._has_nodes(entry.base):
                await self._fleet.changed.wait()
            try:
                nodes = self._language_nodes(entry.base)
            except RequestError as error:
                log.error("requests for the adapter %s will fail: %s", name, error)
                continue
            try:
                await _try_on(nodes, entry.base, entry.adapter)
            except RequestError as error:
                log.error("could not load the adapter %s: %s", name, error)
                if error.status == 400 and self._catalog.adapters().get(name) == entry:  # and no node was lost
                    self._catalog.record_now(entry, ModelState.GONE)
            else:
                self._serve(entry)

    async def load(self, name: str, source: str, base_name: str | None, replaces: bool) -> None:
        """It is served only once every language node of its base has taken it."""
        base = self._catalog.find(base_name).model
        await self._fleet.wait_for_group(base, needs_encoder=False)
        async with self._lock:
            nodes = self._language_nodes(base)
            self._check_name(name, replaces)
            try:
                async with asyncio.timeout(self._settings.load_timeout_s):
                    adapter = await asyncio.to_thread(describe_adapter, source)
                    await _try_on(nodes, base, adapter)
            except TimeoutError:
                raise RequestError("it took longer than the router's --load-timeout-s", status=504) from None
            except (StartupError, OSError) as error:
                raise refusal("lora_path", str(error)) from error
            self._serve(_entry(name, adapter, base))

    def unload(self, name: str) -> None:
        """Requests that have begun go on with it."""
        if (entry := self._catalog.adapters().get(name)) is None:
            raise RequestError(f"no adapter {name!r} is loaded", status=404, code="model_not_found", param="lora_name")
        self._catalog.record_now(entry, ModelState.GONE)
        log.info("unloaded the adapter %r", name)

    def _serve(self, entry: ModelEntry) -> None:
        self._catalog.record_now(entry, ModelState.SERVING)
        log.info(
            "serving the adapter %r from %r, with the digest %s", entry.model.name, entry.source, entry.adapter.digest
        )

    def _has_nodes(self, base: ModelId) -> bool:
        with suppress(RequestError):
            return bool(self._fleet.group(base, needs_encoder=False))
        return False

    def _language_nodes(self, base: ModelId) -> set[Node]:
        group = self._fleet.group(base, needs_encoder=False)
        check_takes_adapters(group, base)
        return group.language_nodes

    def _check_name(self, name: str, replaces: bool) -> None:
        adapters, entries = self._catalog.adapters(), self._catalog.desired.entries.values()
        if any(entry.model.name == name and not entry.base and entry.state is not ModelState.GONE for entry in entries):
            raise refusal("lora_name", "a model has that name")
        if name in adapters and not replaces:
            raise refusal("lora_name", "an adapter has that name; load_inplace would replace it")
        if name not in adapters and len(adapters) >= MAX_ADAPTERS:
            raise RequestError(f"the fleet is at its limit of {MAX_ADAPTERS} adapters")


def check_takes_adapters(group: NodeGroup, base: ModelId) -> None:
    if not all(hosted.takes_adapters for node in group.language_nodes if (hosted := node.hosted(base))):
        raise RequestError(protocol.NO_ADAPTERS)


async def _try_on(nodes: set[Node], base: ModelId, adapter: Adapter) -> None:
    for failure in await asyncio.gather(*(_Trial().run(node, base, adapter) for node in nodes)):
        if failure:
            raise failure


class _Trial:
    """Has one node load an adapter."""

    def __init__(self) -> None:
        self._outcome: asyncio.Future[Exception | None] = asyncio.Future()

    async def run(self, node: Node, base: ModelId, adapter: Adapter) -> Exception | None:
        attempt = secrets.randbits(63)
        node.attempts[attempt] = self
        try:
            node.send(protocol.LoadAdapter(attempt, base, adapter=adapter))
            if node.lost:
                self.on_lost(node, node.lost)
            return await self._outcome
        finally:
            del node.attempts[attempt]
            node.send(protocol.Cancel(attempt))

    def on_message(self, node: Node, message: AttemptMessage) -> None:
        if isinstance(message, protocol.Failed):
            self._settle(refusal("lora_path", f"on {node}, {message.reason}"))
        elif isinstance(message, protocol.AdapterLoaded):
            self._settle(None)

    def on_token(self, index: int, token: int, logprobs: Logprobs | None) -> None:
        pass

    def on_lost(self, node: Node, reason: str) -> None:
        self._settle(RequestError(f"{node} {reason}", status=503, code="no_nodes"))

    def end(self, cause: Exception) -> None:
        self._settle(cause)

    def _settle(self, outcome: Exception | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)


def _entry(name: str, adapter: Adapter, base: ModelId) -> ModelEntry:
    model = ModelId(name, adapter.digest, _LABEL)
    return ModelEntry(
        model, PRELOAD_VERSION, ModelState.SERVING, adapter.source, False, branch=adapter.revision, base=base
    )
