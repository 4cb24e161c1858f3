"""What the two completion routes share: running a request, and replying with it whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.types import Send

from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.replies import (
    ChatCompletionChunk,
    CompletionUsage,
    TextCompletion,
    TopLogprob,
    WithTimeline,
)
from router.api.schema import GenerationBody
from router.api.whole_reply import EncodedList, encode_reply, send_reply
from router.generation.choices import Choices
from router.generation.output import Step
from router.request import ChatRequest

Body = TypeVar("Body", bound=GenerationBody)
Chunk = ChatCompletionChunk | TextCompletion

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_STEP_BYTES = 150  # in memory


class Writer(ABC):
    """Puts one request's steps into a route's shapes."""

    id_prefix: ClassVar[str]

    def __init__(self, body: GenerationBody, request: ChatRequest, choices: Choices) -> None:
        self.id, self.created = f"{self.id_prefix}-{body.request_id or secrets.token_hex(12)}", int(time.time())
        self.model, self.fingerprint = body.model or choices.model.id.name, choices.model.id.public_revision
        self.reading = choices.each[0].output.reading
        self._names_ids = bool(body.return_tokens_as_token_ids)
        self.request = request
        self.choices = choices
        self.with_ids = bool(body.return_token_ids)
        self.is_plain = self.reading.is_plain and not self.with_ids and request.logprobs is None
        """Whether the chunks between a choice's first and last differ only in their text."""

    @abstractmethod
    def whole(self, steps: list[list[Step]]) -> Mapping[str, Any]:
        """`steps` has a list for each choice. Their logprobs are left out."""

    @abstractmethod
    def logprobs(self, step: Step) -> Mapping[str, Any] | None:
        """Lists with one item each. Call this once for each step, in order."""

    @abstractmethod
    def chunks(self, step: Step) -> Sequence[Chunk]: ...

    @abstractmethod
    def empty_chunk(self) -> Chunk: ...

    def text_chunk(self, earlier: Step, text: str) -> Chunk:
        return self.chunks(replace(earlier, text=text))[0]

    def usage(self) -> CompletionUsage:
        usage = self.choices.usage
        reply: CompletionUsage = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self.reading.reasoning:
            reply["completion_tokens_details"] = {"reasoning_tokens": self.choices.reasoning_tokens}
        return reply

    def logprob(self, token: int, logprob: float) -> TopLogprob:
        spelled = self.choices.model.token_bytes(token)
        text = f"token_id:{token}" if self._names_ids else spelled.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(spelled)}


class GenerationEndpoint(Endpoint[Body]):
    @abstractmethod
    def writer(self, body: Body, request: ChatRequest, choices: Choices) -> Writer: ...

    async def answer(self, body: Body, request: Request, send: Send) -> None:
        chat, timeline = await self.offload(request, partial(body.to_request, request)), body.start_timeline()
        async with self.service.chat(chat) as choices, aclosing(choices.steps()) as steps:
            writer = self.writer(body, chat, choices)
            if not body.stream:
                return await self._reply_whole(writer, steps, timeline, send)
            options = body.stream_options if body.stream_options and body.stream_options.include_usage else None
            latest: Step | None = await anext(steps)  # until the first token, a failure still gets its own status
            tells_usage, is_single = bool(options and options.continuous_usage_stats), len(choices.each) == 1
            async with EventStream(send, timeline) as events:
                is_plain = writer.is_plain and not tells_usage
                add_text: dict[int, Callable[[str], None]] = {}
                while latest:
                    if latest.finish_reason or latest.index not in add_text:
                        for chunk in writer.chunks(latest):
                            events.add({**chunk, "usage": writer.usage()} if tells_usage else chunk)
                    elif latest.text:
                        add_text[latest.index](latest.text)
                    if not (is_single if latest.finish_reason else latest.has_more):
                        await events.flush()  # else it goes with the next step, or with the stream's end
                    if is_plain and latest.index not in add_text and not latest.finish_reason:
                        add_text[latest.index] = events.adder(partial(writer.text_chunk, latest))
                    latest = await anext(steps, None)
                if last := {**({"usage": writer.usage()} if options else {}), **timeline()}:
                    events.add({**writer.empty_chunk(), **last})

    async def _reply_whole(
        self, writer: Writer, steps: AsyncIterator[Step], timeline: Callable[[], WithTimeline], send: Send
    ) -> None:
        each: list[list[Step]] = [[] for _ in writer.choices.each]
        tables = [defaultdict[str, EncodedList](EncodedList) for _ in each]
        claim, size_bytes = writer.request.qos.claim, 0
        with self.admission.gathering_reply(claim):
            async for step in steps:
                for name, (item,) in (writer.logprobs(step) or {}).items():
                    size_bytes += tables[step.index][name].append(item)
                each[step.index].append(replace(step, logprobs=None) if step.logprobs else step)
                size_bytes += _STEP_BYTES
                self.admission.buffer(claim, "reply", size_bytes)
        spans = timeline()

        def encode() -> list[bytes | bytearray]:
            whole = writer.whole(each)
            for choice, table in zip(whole["choices"], tables, strict=True):
                choice["logprobs"] = dict(table) or None
            return encode_reply({**whole, **spans})

        tokens = sum(
            len(choice.answer.prompt.token_ids) // 10 + len(choice.answer.token_ids) for choice in writer.choices.each
        )
        await send_reply(await self.service.resources.offload(claim.tenant, tokens, encode), send)
