"""What the two completion routes share: running a request, and replying with it whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import ClassVar, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.replies import ChatCompletionChunk, CompletionUsage, TextCompletion, TopLogprob
from router.api.schema import GenerationBody
from router.generation.choices import Choices, Step
from router.request import ChatRequest

Body = TypeVar("Body", bound=GenerationBody)
Chunk = ChatCompletionChunk | TextCompletion

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Writer(ABC):
    """Puts one request's steps into a route's shapes."""

    id_prefix: ClassVar[str]

    def __init__(self, body: GenerationBody, request: ChatRequest, choices: Choices) -> None:
        self.id, self.created, self.model = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time()), body.model
        self.request = request
        self.choices = choices
        self.with_ids = bool(body.return_token_ids)
        self.is_plain = not (self.with_ids or request.tools) and request.logprobs is None
        """Whether the chunks between a choice's first and last differ only in their text."""

    @abstractmethod
    def whole(self, steps: list[list[Step]]) -> Mapping[str, object]:
        """`steps` has a list for each choice."""

    @abstractmethod
    def chunks(self, step: Step) -> Sequence[Chunk]: ...

    @abstractmethod
    def empty_chunk(self) -> Chunk: ...

    def text_chunk(self, earlier: Step, text: str) -> Chunk:
        return self.chunks(replace(earlier, text=text))[0]

    def usage(self) -> CompletionUsage:
        usage = self.choices.usage
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def logprob(self, token: int, logprob: float) -> TopLogprob:
        spelled = self.choices.model.token_bytes(token)
        text = spelled.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(spelled)}


class GenerationEndpoint(Endpoint[Body]):
    @abstractmethod
    def writer(self, body: Body, request: ChatRequest, choices: Choices) -> Writer: ...

    async def answer(self, body: Body, request: Request, send: Send) -> None:
        chat, timeline = body.to_request(request), body.start_timeline()
        async with self.service.chat(chat) as choices, aclosing(choices.steps()) as steps:
            writer = self.writer(body, chat, choices)
            if not body.stream:
                each: list[list[Step]] = [[] for _ in choices.each]
                async for step in steps:
                    each[step.index].append(step)
                whole = {**writer.whole(each), **timeline()}
                return await JSONResponse(whole)(request.scope, request.receive, send)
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
