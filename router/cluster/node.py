"""One session with one node, and the attempts that use it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import msgspec

from common.identity import ModelId
from common.rpc.address import Address
from common.rpc.link import Link
from common.rpc.peer_policy import PeerPolicy
from common.rpc.protocol import (
    DRAINING,
    Assign,
    AttemptMessage,
    Busy,
    HostedModel,
    Message,
    Models,
    Neighbours,
    Offered,
    OfferedInAll,
    Stage,
    Status,
    Subscribe,
    Tokens,
)
from common.scheduling.cores import Demand
from common.scheduling.sampling_params import Logprobs
from common.wire import Frame

_AVOIDED_FOR_S = 30


class Subscriber(Protocol):
    def on_message(self, node: "Node", message: AttemptMessage) -> None: ...

    def on_token(self, index: int, token: int, logprobs: Logprobs | None) -> None: ...

    def on_lost(self, node: "Node", reason: str) -> None: ...

    def end(self, cause: Exception) -> None: ...


class Node:
    """A lost node stays lost. The fleet makes a new `Node` for its address."""

    status: Status

    def __init__(
        self,
        address: Address,
        parent: Address | None,
        on_status: Callable[["Node"], None],
        on_busy: Callable[["Node"], None],
        on_lost: Callable[["Node", str], None],
        peer_policy: PeerPolicy,
    ) -> None:
        self.address = address
        self.parent = parent
        """The node that started this one as a child process, if any."""
        self.has_answered = False
        self.is_wanted = True
        """False once its address has left the names, while it finishes what it has."""
        self.lost: str | None = None
        self.attempts: dict[int, Subscriber] = {}
        self.assigned = 0
        """Requests or pieces that this router has here. A status would report them too late for a burst."""
        self.assigned_tokens = 0
        """Likewise, the prompt tokens that are yet to be computed."""
        self._others = self._others_tokens = 0  # of other routers, as of the last status
        self._avoid_until_s = WeakKeyDictionary[Node, float]()
        self.status_period_s = 0.0
        self._next_status: asyncio.Future[None] | None = None
        self._next_sum: asyncio.Future[OfferedInAll] | None = None
        self.demand: Demand | None = None
        self.neighbours: Neighbours | None = None
        """What it was last told."""
        self._told: Models | None = None
        self._on_status = on_status
        self._on_busy = on_busy
        self._on_lost = on_lost
        self._link = Link(address, self._receive, self._lose, peer_policy=peer_policy, watch=True)

    @property
    def load(self) -> int:
        return self.assigned + self._others

    @property
    def queued_tokens(self) -> int:
        return self.assigned_tokens + self._others_tokens

    @property
    def device_id(self) -> tuple[str, str | None]:
        """Nodes with the same one compete for a device."""
        return self.status.memory_domain or self.address.host, self.status.device

    @property
    def cores_id(self) -> tuple[tuple[str, str | None], str]:
        """As `device_id`, but nodes that are pinned to different cores differ."""
        return self.device_id, self.status.affinity

    @property
    def is_draining(self) -> bool:
        return self.status.state == DRAINING

    def note_failed_transfer(self, peer: "Node") -> None:
        """A transfer between the two has failed. Without this, each new request would have to find that out."""
        self._avoid_until_s[peer] = time.monotonic() + _AVOIDED_FOR_S

    def reachable(self, peers: dict[str, "Node"]) -> dict[str, "Node"]:
        if not self._avoid_until_s or max(self._avoid_until_s.values()) <= (now_s := time.monotonic()):
            return peers
        return {id_: peer for id_, peer in peers.items() if self._avoid_until_s.get(peer, 0) <= now_s}

    def tell_neighbours(self, neighbours: Neighbours) -> None:
        if neighbours != self.neighbours:
            self.neighbours = neighbours
            self._link.send(neighbours)

    def subscribe(self, period_s: float) -> asyncio.Future[None]:
        """Done at the next status, which the node sends at once."""
        self.status_period_s = period_s
        self._link.send(Subscribe(period_s))
        self._next_status = self._next_status or asyncio.get_running_loop().create_future()
        return self._next_status

    def assign(self, message: Assign) -> None:
        self._link.send(message)

    def post(self, offered: Offered) -> asyncio.Future[OfferedInAll]:
        """It is never done if the node is lost, or if the next is posted first."""
        self._link.send(offered)
        self._next_sum = asyncio.get_running_loop().create_future()
        return self._next_sum

    def tell(self, models: Models) -> None:
        if models != self._told:
            self._told = models
            self._link.send(models)

    def hosted(self, model: ModelId) -> HostedModel | None:
        return next((hosted for hosted in self.status.models if hosted.id == model), None)

    def send(self, message: AttemptMessage, frames: Sequence[Frame] = ()) -> None:
        self._link.send(message, frames)

    def close(self) -> None:
        self._link.close()

    def describe(self) -> dict[str, Any]:
        status = self.status
        profile = status.stats.prompt_profile if status.role.can_do(Stage.PREFILL) else status.stats.profile
        fields = ("id", "role", "pid", "state", "engine", "device", "kernels", "fallbacks", "transports", "counters")
        return {
            **{name: getattr(status, name) for name in fields},
            "duty": status.duty,
            "version": status.release,
            "phase": status.phase or None,
            "pinned": status.assignment.is_pinned,
            "workarounds": status.workarounds,
            "address": str(self.address),
            "host": self.parent and str(self.parent),
            "models": [
                {"name": m.id.name, "revision": m.id.public_revision, "variant": m.variant, "kv_format": m.kv_format}
                for m in status.models
            ],
            "kv_tokens": status.stats.kv_tokens,
            "longest_step_s": max((step_s for _, step_s in profile), default=None),
            **msgspec.structs.asdict(status.load),
        }

    def __str__(self) -> str:
        return f"the {self.status.role} node at {self.address}"

    def _receive(self, message: Message, _: list[memoryview]) -> None:
        if isinstance(message, Tokens):
            for attempt, index, token, logprobs in message.tokens:
                if subscriber := self.attempts.get(attempt):  # else the attempt is over, and the token is late
                    subscriber.on_token(index, token, logprobs)
        elif isinstance(message, Status):
            is_news = not self.has_answered or message.offering != self.status.offering
            self.status, self.has_answered = message, True
            self._others = max(0, message.load.running + message.load.waiting - self.assigned)
            self._others_tokens = max(0, sum(message.stats.prompt_backlog) - self.assigned_tokens)
            if self._next_status:
                self._next_status.set_result(None)
                self._next_status = None
            if is_news:
                self._on_status(self)
        elif isinstance(message, OfferedInAll) and self._next_sum and not self._next_sum.done():
            self._next_sum.set_result(message)
        elif isinstance(message, Busy):
            self.demand = message.demand
            self._on_busy(self)
        elif isinstance(message, AttemptMessage) and message.attempt in self.attempts:
            self.attempts[message.attempt].on_message(self, message)

    def _lose(self, reason: str) -> None:
        self.lost = reason
        self._on_lost(self, reason)
        for subscriber in list(self.attempts.values()):
            subscriber.on_lost(self, reason)
