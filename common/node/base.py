"""A node without a model of its own: a port, a status, and the child processes that the desired state asks for."""

import asyncio
import logging
import os
import secrets
import signal
from contextlib import suppress

from common.config.settings import NodeSettings
from common.errors import StartupError
from common.identity import ModelId
from common.node.metrics import NodeMetrics
from common.node.publisher import Publisher
from common.release import release
from common.rpc import protocol
from common.rpc.address import Address, is_loopback, own_host
from common.rpc.desired_models import ModelState
from common.rpc.inspection import inspect
from common.rpc.listener import Listener
from common.rpc.protocol import Assignment, Message, Role
from common.supervisor.lifecycle import send_heartbeats
from common.supervisor.models import ModelSupervisor
from common.telemetry.families import exposition
from common.telemetry.port import serve_metrics
from common.transfer.arena import memory_domain

log = logging.getLogger(__name__)

_DRAIN_POLL_S, _IDLE_CHECKS = 0.05, 3


class BaseNode:
    def __init__(self, role: Role, settings: NodeSettings, assignment: Assignment | None = None) -> None:
        self.role = role
        self._assignment = assignment or Assignment()
        self._settings = settings
        self._id = f"{role}-{secrets.token_hex(4)}"
        self._is_draining = False
        self.metrics = NodeMetrics()
        if not (settings.cluster_secret or settings.allow_insecure or is_loopback(settings.host)):
            raise StartupError(
                f"anyone who reaches {settings.host} could use this node and read its prompts. Give all routers and "
                "nodes the same TRIPTYCH_CLUSTER_SECRET, or pass --allow-insecure"
            )
        self._listener = Listener(
            Address(settings.host, settings.port), self._receive, self._peer_lost, settings.peer_policy
        )
        self._publisher = Publisher(self._status, self._listener.send)
        self._supervisor = ModelSupervisor(role, settings, self._publisher.publish_soon)

    async def run(self) -> None:
        """Serve until SIGTERM, and then drain."""
        is_told = asyncio.Event()

        async def leave() -> None:
            await is_told.wait()
            await self.drain()

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_told.set)
        tasks = []
        if port := self._settings.metrics_port:
            listener = Address(self._settings.host, port).listen()
            tasks.append(asyncio.create_task(serve_metrics(listener, self._exposition, self._readiness_error)))
        tasks += [asyncio.create_task(each) for each in (self.serve(), leave())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def drain(self) -> None:
        """Routers place no more work here. What is left when this returns, they resume elsewhere."""
        log.info("draining")
        self._is_draining = True
        self._supervisor.drain_children()
        self._publisher.publish()
        await asyncio.sleep(_DRAIN_POLL_S)  # or routers could take the end for a crash
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.handover_after_s):
                idle_checks = 0
                while idle_checks < _IDLE_CHECKS:  # work may still be on its way here, and tokens on their way out
                    await asyncio.sleep(_DRAIN_POLL_S)
                    idle_checks = idle_checks + 1 if self._is_idle() else 0
        self._supervisor.children.send_signal(signal.SIGKILL)  # a frozen one would not notice that we have gone

    async def serve(self) -> None:
        self._supervisor.begin(None)
        log.info("listening on %s, with no model of its own", Address(self._settings.host, self._settings.port))
        send_heartbeats()
        await asyncio.Future()

    def _receive(self, peer: bytes, message: Message, frames: list[memoryview]) -> None:
        self._publisher.receive(peer, message)
        if isinstance(message, protocol.Models):
            self._supervisor.receive(peer, message)
        elif isinstance(message, protocol.Inspect):
            self._listener.send(peer, self._inspection())
        elif isinstance(message, protocol.Assign):
            self._assign(message)

    def _assign(self, message: protocol.Assign) -> None:
        if message.by_operator or not self._assignment.is_pinned:
            self._assignment = message.assignment
            self._publisher.publish()

    def _inspection(self) -> protocol.Inspection:
        status, labels = self._status(), {"role": self.role.value}
        for hosted in status.models:
            labels |= {"model": hosted.id.name, "revision": hosted.id.public_revision}
        return protocol.Inspection(status.state, labels, self.metrics.families(status))

    async def _serving_children(self) -> dict[ModelId, protocol.Inspection]:
        host = own_host(self._settings.host)
        running = {
            model: Address(host, child.port) for model, child in self._supervisor.children.by_model.items() if child.pid
        }
        found = zip(running, await inspect(running.values(), self._settings.peer_policy), strict=True)
        return {model: inspection for model, inspection in found if inspection and "model" in inspection.labels}

    async def _exposition(self) -> bytes:
        children = await self._serving_children()
        return exposition((each.labels, each.families) for each in (self._inspection(), *children.values()))

    async def _readiness_error(self) -> str | None:
        """A node is ready once it can take another's place: with every model that the fleet serves."""
        children, status = await self._serving_children(), self._status()
        if status.state not in ("ready", "empty"):
            return status.state
        if not status.models and not self._supervisor.has_heard:
            return "no router has said which models to load"
        loaded = {*children, *(hosted.id for hosted in status.models)}
        wanted = self._supervisor.wanted.items()
        missing = [str(model) for model, entry in wanted if entry.state is ModelState.SERVING and model not in loaded]
        return f"lacks {', '.join(missing)}" if missing else None

    def _peer_lost(self, peer: bytes) -> None:
        self._publisher.peer_lost(peer)
        self._supervisor.peer_lost(peer)

    def _is_idle(self) -> bool:
        load = self._status().load
        return not (load.running or load.waiting or load.rooms or self._supervisor.children.by_model)

    def _status(self) -> protocol.Status:
        return protocol.Status(
            id=self._id,
            role=self.role,
            pid=os.getpid(),
            state=self._state("empty"),
            engine=None if self.role is Role.ENCODE else self._settings.engine,
            transport=self._settings.transport,
            memory_domain=memory_domain(),
            desired=self._supervisor.desired.shared,
            children=self._supervisor.children.statuses(),
            has_metrics_port=bool(self._settings.metrics_port),
            assignment=self._assignment,
            release=release(),
        )

    def _state(self, usual: str) -> str:
        return protocol.DRAINING if self._is_draining else usual
