"""One session with one node, and the attempts that use it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from common.models.identity import ModelId
from common.node.address import Address
from common.node.link import Link
from common.node.protocol import AttemptMessage, HostedModel, Message, Status, Tokens
from common.wire import Frame


class Subscriber(Protocol):
    def on_message(self, node: "Node", message: AttemptMessage) -> None: ...

    def on_token(self, index: int, token: int) -> None: ...

    def on_lost(self, node: "Node", reason: str) -> None: ...


class Node:
    """A lost node stays lost. The fleet makes a new `Node` for its address."""

    status: Status

    def __init__(
        self, address: Address, on_status: Callable[["Node"], None], on_lost: Callable[["Node", str], None]
    ) -> None:
        self.address = address
        self.has_answered = False
        self.lost: str | None = None
        self.attempts: dict[int, Subscriber] = {}
        self.assigned = 0
        """Requests or pieces that this router has here. A status would report them too late for a burst."""
        self._on_status = on_status
        self._on_lost = on_lost
        self._link = Link(address, self._receive, self._lose, watch=True)

    @property
    def load(self) -> int:
        return max(self.assigned, self.status.load.running + self.status.load.waiting)

    def hosted(self, model: ModelId) -> HostedModel | None:
        return next((hosted for hosted in self.status.models if hosted.id == model), None)

    def send(self, message: AttemptMessage, frames: Sequence[Frame] = ()) -> None:
        self._link.send(message, frames)

    def close(self) -> None:
        self._link.close()

    def describe(self) -> dict[str, Any]:
        status = self.status
        fields = ("id", "role", "pid", "state", "engine", "device", "kernels", "fallbacks", "transports", "counters")
        return {
            **{name: getattr(status, name) for name in fields},
            "address": str(self.address),
            "models": [
                {**msgspec.structs.asdict(m.id), "variant": m.variant, "kv_format": m.kv_format} for m in status.models
            ],
            **msgspec.structs.asdict(status.load),
        }

    def __str__(self) -> str:
        return f"the {self.status.role} node at {self.address}"

    def _receive(self, message: Message, _: list[memoryview]) -> None:
        if isinstance(message, Tokens):
            for attempt, index, token in message.tokens:
                if subscriber := self.attempts.get(attempt):  # else the attempt is over, and the token is late
                    subscriber.on_token(index, token)
        elif isinstance(message, Status):
            is_news = not self.has_answered or message.models != self.status.models
            self.status, self.has_answered = message, True
            if is_news:
                self._on_status(self)
        elif isinstance(message, AttemptMessage) and message.attempt in self.attempts:
            self.attempts[message.attempt].on_message(self, message)

    def _lose(self, reason: str) -> None:
        self.lost = reason
        self._on_lost(self, reason)
        for subscriber in list(self.attempts.values()):
            subscriber.on_lost(self, reason)
