"""What the Responses and Messages APIs share: an answer is a row of blocks, each of reasoning, text or one call."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from starlette.requests import Request
from starlette.types import Send

from router.api.endpoint import Endpoint
from router.api.events import NamedEventStream
from router.api.shared_fields import SamplingFields
from router.api.whole_reply import encode_reply, send_reply
from router.generation.choices import Choices
from router.generation.output import ReasoningDelta, Step
from router.prompt.tools.parser import CallDelta

Body = TypeVar("Body", bound=SamplingFields)
Event = Mapping[str, Any]
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    name: str
    """Of the tool that it calls."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.deltas)


class BlockWriter(ABC):
    """Puts one answer into an API's shapes. It passes each event to `emit`."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.blocks: list[Block] = []
        self.last_step: Step | None = None
        """Once the answer has ended."""
        self.emit: Callable[[Event], None] = lambda _: None

    def add(self, step: Step) -> None:
        for delta in step.deltas:
            match delta:
                case CallDelta():
                    self._extend("call", delta.arguments, delta.name)
                case ReasoningDelta():
                    self._extend("reasoning", delta.text)
                case _:
                    self._extend("text", delta)
        if step.finish_reason:
            if not self.blocks:  # clients look for one
                self._extend("text", "")
            self.last_step = step
            self.close(self.blocks[-1])
            self.end()

    def _extend(self, kind: BlockKind, text: str, name: str | None = None) -> None:
        if name or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                self.close(self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, name or ""))
            self.open(self.blocks[-1])
        if text:
            self.blocks[-1].deltas.append(text)
            self.grow(self.blocks[-1], text)

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def open(self, block: Block) -> None: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def close(self, block: Block) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def failure(self, error: Exception) -> Event:
        """The last event of a stream that fails."""

    @abstractmethod
    def whole(self) -> Mapping[str, Any]: ...


class BlockEndpoint(Endpoint[Body]):
    @abstractmethod
    def writer(self, body: Body, choices: Choices) -> BlockWriter: ...

    async def answer(self, body: Body, request: Request, send: Send) -> None:
        chat = await self.offload(request, partial(body.to_request, request))
        async with self.service.chat(chat) as choices, aclosing(choices.steps()) as steps:
            writer = self.writer(body, choices)
            if not body.stream:
                async for each in steps:
                    writer.add(each)
                return await send_reply(encode_reply(writer.whole()), send)
            step: Step | None = await anext(steps)  # until the first token, a failure still gets its own status
            async with NamedEventStream(send, writer.failure) as events:
                writer.emit = events.add
                writer.begin()
                while step:
                    writer.add(step)
                    if not (step.has_more or step.finish_reason):
                        await events.flush()
                    step = await anext(steps, None)
