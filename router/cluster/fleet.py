"""Finds the nodes that this router can reach, and keeps track of them."""

import asyncio
import logging
import socket
from contextlib import suppress

from zmq import ZMQError

from common.identity import ModelId
from common.rpc.address import Address
from common.rpc.link import REFUSED
from common.rpc.peer_policy import DEFAULT_POLICY, PeerPolicy
from common.rpc.protocol import STATUS_DELAY_S, Stage
from router.cluster.groups import NodeGroup, Serving, describe_kinds, form_groups, mismatches
from router.cluster.neighbours import Neighbourhoods
from router.cluster.node import Node
from router.errors import RequestError

log = logging.getLogger(__name__)

_RESOLVE_PERIOD_S = 2
_RECONNECT_DELAY_S = 0.1
_MAX_NAMED = 5
_EAGER_NODES = 16  # a larger fleet shares the rate of statuses that these would send
_REFRESH_S = 0.1


def needed_stages(needs_encoder: bool) -> list[Stage]:
    return list(Stage) if needs_encoder else [Stage.PREFILL, Stage.DECODE]


class Fleet:
    def __init__(self, names: list[Address], node_wait_s: float, peer_policy: PeerPolicy = DEFAULT_POLICY) -> None:
        self._peer_policy = peer_policy
        self._closed: RequestError | None = None
        self._hung_up: set[Address] = set()
        self._refusing: set[Address] = set()  # those that have hung up twice in a row
        self._resolved: dict[Address, set[Address]] = {name: set() for name in names}
        self._node_wait_s = node_wait_s
        self._is_due = False
        self._nodes: dict[Address, Node] = {}
        self._groups: dict[ModelId, list[NodeGroup]] = {}
        self._working: dict[ModelId, NodeGroup] | None = None
        self._warnings: dict[ModelId, list[str]] = {}
        self._unloaded: set[ModelId] = set()
        self._neighbourhoods = Neighbourhoods()
        self.changed = asyncio.Event()
        """Set, and replaced, when a node comes, goes or changes its models."""

    @property
    def nodes(self) -> list[Node]:
        """Those that answer, each once even if it has several addresses."""
        answering = (node for node in self._nodes.values() if node.has_answered and not node.lost)
        return list({node.status.id: node for node in sorted(answering, key=lambda node: node.is_wanted)}.values())

    @property
    def parents(self) -> list[Node]:
        return [node for node in self.nodes if node.parent is None]

    def unreachable(self) -> dict[Address, str]:
        """The addresses and names that this router was given, at which no node answers, each with what is known."""
        silent = (
            each for each, node in self._nodes.items() if not node.parent and (node.lost or not node.has_answered)
        )
        found = {address: REFUSED if address in self._refusing else "nothing answers" for address in silent}
        return found | {name: "the name has no address" for name, addresses in self._resolved.items() if not addresses}

    async def refresh(self) -> None:
        """Get the present figures of those nodes that send theirs only now and then."""
        if answers := [node.subscribe(node.status_period_s) for node in self.nodes if node.status_period_s]:
            await asyncio.wait(answers, timeout=_REFRESH_S)

    def close(self, cause: RequestError) -> None:
        """End every attempt, and every wait for nodes."""
        self._closed = cause
        self.note_change()
        for attempt in {attempt for node in self._nodes.values() for attempt in node.attempts.values()}:
            attempt.end(cause)

    async def discover(self) -> None:
        """Follow the addresses of every name, for ever."""
        await asyncio.gather(self._keep_reconciling(), *map(self._follow, self._resolved))

    def group(self, model: ModelId, needs_encoder: bool, variant: str | None = None) -> NodeGroup:
        """With that dtype and those weights, if `variant` names them. Raises a 503 that says what is missing."""
        if group := self._group(model, needs_encoder, variant):
            return group
        if self._group(model, needs_encoder, None):
            message = (
                f"the answer began on {variant}, and the nodes that are left differ in dtype, quantization or weights"
            )
        else:
            message = self._explain(model, needed_stages(needs_encoder))
        raise RequestError(message, status=503, code="no_nodes")

    def working_groups(self) -> dict[ModelId, NodeGroup]:
        """For each model that can be served, the nodes that get its requests."""
        if self._working is None:
            models = dict.fromkeys(hosted.id for node in self.nodes for hosted in node.status.models)
            groups = ((model, self._group(model, True, None) or self._group(model, False, None)) for model in models)
            self._working = {model: group for model, group in groups if group}
        return self._working

    def warnings(self, model: ModelId) -> list[str]:
        self._form_groups(model)
        return self._warnings[model]

    async def wait_for_group(self, model: ModelId, needs_encoder: bool, variant: str | None = None) -> NodeGroup:
        if not self._closed and (group := self._group(model, needs_encoder, variant)):
            return group
        with suppress(TimeoutError):
            async with asyncio.timeout(self._node_wait_s):
                while not (self._closed or model in self._unloaded or self._group(model, needs_encoder, variant)):
                    await self.changed.wait()
        if self._closed:
            raise self._closed
        if model in self._unloaded and not self._group(model, needs_encoder, variant):
            message = f"{model} is being unloaded, and a node that this request needs has gone"
            raise RequestError(message, status=503, code="no_nodes")
        return self.group(model, needs_encoder, variant)

    def note_unloaded(self, models: set[ModelId]) -> None:
        """No new node will load these, so nobody waits for one."""
        if models != self._unloaded:
            self._unloaded = models
            self._warnings = {model: each for model, each in self._warnings.items() if model not in models}
            self.note_change()

    def _group(self, model: ModelId, needs_encoder: bool, variant: str | None) -> NodeGroup | None:
        self._form_groups(model)
        return _first_complete([each for each in self._groups[model] if variant in (None, each.variant)], needs_encoder)

    def _form_groups(self, model: ModelId) -> None:
        """Once after each change in the fleet."""
        if model in self._groups:
            return
        serving = self._serving(model)
        self._groups[model] = groups = form_groups(serving)
        in_use = [group for needs_encoder in (False, True) if (group := _first_complete(groups, needs_encoder))]
        logged = self._warnings.get(model, [])
        self._warnings[model] = mismatches(serving, in_use)
        for warning in self._warnings[model]:
            if warning not in logged:
                log.warning("%s", warning)

    def _serving(self, model: ModelId) -> Serving:
        open_nodes = (node for node in self.nodes if node.is_wanted and not node.is_draining)
        return [(node, hosted) for node in open_nodes if (hosted := node.hosted(model))]

    def _explain(self, model: ModelId, stages: list[Stage]) -> str:
        serving = self._serving(model)
        missing = [stage for stage in stages if not any(node.status.role.can_do(stage) for node, _ in serving)]
        if not missing:
            return f"the nodes differ in dtype, quantization, weights, engine or KV format: {describe_kinds(serving)}"
        parents = [parent for parent in self.parents if any(map(parent.status.role.can_do, missing))]
        others = [f"; {parent} {_unavailable_reason(parent, model)}" for parent in parents]
        others += [f"; {address} {REFUSED}" for address in sorted(self._refusing)]
        silent = [address for address in self.unreachable() if address not in self._refusing]
        others += [f"; nothing answers at {each}" for each in silent[:_MAX_NAMED]]
        workers = "" if missing == [Stage.ENCODE] else ", nor a worker"
        return f"no {' or '.join(missing)} node is ready for {model}{workers}{''.join(others)}"

    async def _follow(self, name: Address) -> None:
        resolves = True
        while True:
            try:
                found = await asyncio.to_thread(socket.getaddrinfo, *name, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:  # keep the addresses we have: their nodes may be fine
                if resolves:
                    log.warning("cannot resolve %s: %s", name.host, error)
                resolves = False
            else:
                addresses, resolves = {Address(str(entry[4][0]), name.port) for entry in found}, True
                if addresses != self._resolved[name]:
                    self._resolved[name] = addresses
                    self._reconcile_soon(0)
                if addresses == {name}:  # an address, not a name
                    return
            await asyncio.sleep(_RESOLVE_PERIOD_S)

    async def _keep_reconciling(self) -> None:
        """For nodes that are no longer wanted, and have meanwhile finished their work."""
        while True:
            await asyncio.sleep(_RESOLVE_PERIOD_S)
            self._reconcile()

    def _reconcile_soon(self, delay_s: float) -> None:
        """It looks at every node, so it must not run for each of them."""

        def reconcile() -> None:
            self._is_due = False
            self._reconcile()

        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(delay_s, reconcile)

    def _reconcile(self) -> None:
        """A child is kept while it answers, because a parent that unloads its own model is away for a moment."""
        wanted: dict[Address, Address | None] = dict.fromkeys(set[Address]().union(*self._resolved.values()))
        for parent in self.parents:
            ports = (child.port for child in parent.status.children if not child.error and parent.address in wanted)
            wanted |= {Address(parent.address.host, port): parent.address for port in ports}
        for address, node in list(self._nodes.items()):
            is_wanted = address in wanted or (node.parent in wanted and node.has_answered)
            if node.lost or not (is_wanted or node.attempts):
                self._nodes.pop(address).close()
                self.note_change()
            elif node.is_wanted != is_wanted:  # or under load it would never be without attempts
                node.is_wanted = is_wanted
                self.note_change()
        self._hung_up &= wanted.keys()
        self._refusing &= wanted.keys()
        for address in sorted(wanted.keys() - self._nodes.keys()):
            callbacks = self._on_status, self._neighbourhoods.on_busy, self._on_lost
            try:
                self._nodes[address] = Node(address, wanted[address], *callbacks, self._peer_policy)
            except ZMQError as error:  # as when this process has no descriptor left. The next round tries again.
                log.warning("cannot connect to %s: %s", address, error)
        self._neighbourhoods.regroup(self.nodes)
        doublings = ((len(self._nodes) - 1) // _EAGER_NODES).bit_length() if self._nodes else 0
        period_s = STATUS_DELAY_S * 2**doublings if doublings else 0
        for node in self._nodes.values():
            if node.status_period_s != period_s:
                node.subscribe(period_s)

    def _on_status(self, node: Node) -> None:
        log.debug("%s is %s", node, node.status.state)
        self._forget_refusals(node.address)
        if node.status.children:
            self._reconcile()
        else:
            self._reconcile_soon(_RECONNECT_DELAY_S)  # so that its neighbours hear of it
        self.note_change()

    def _on_lost(self, node: Node, reason: str) -> None:
        if node.has_answered:
            log.log(logging.INFO if node.is_draining else logging.WARNING, "%s %s", node, reason)
        elif reason != REFUSED:
            self._forget_refusals(node.address)
        elif node.address not in self._hung_up:
            self._hung_up.add(node.address)  # a frozen node that is killed hangs up too, but only once
        elif node.address not in self._refusing:
            self._refusing.add(node.address)
            log.warning("%s %s", node.address, reason)
        self.note_change()
        self._reconcile_soon(_RECONNECT_DELAY_S)

    def _forget_refusals(self, address: Address) -> None:
        self._hung_up.discard(address)
        self._refusing.discard(address)

    def note_change(self) -> None:
        self._groups.clear()
        self._working = None
        self.changed.set()
        self.changed = asyncio.Event()


def _first_complete(groups: list[NodeGroup], needs_encoder: bool) -> NodeGroup | None:
    for group in groups:
        if all(map(group.nodes, needed_stages(needs_encoder))):
            return group
    return None


def _unavailable_reason(parent: Node, model: ModelId) -> str:
    status = parent.status
    for child in status.children:
        if child.model == model and not parent.is_draining:
            return f"cannot run it: {child.error}" if child.error else "is starting it"
    return f"serves {status.models[0].id}" if status.state == "ready" else f"is {status.state}"
