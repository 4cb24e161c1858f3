"""What the two completion routes share: running a request, and replying with it whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import ClassVar, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.replies import ChatCompletionChunk, CompletionUsage, TextCompletion, TopLogprob
from router.api.schema import GenerationBody
from router.choices import Choices, Step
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

    @abstractmethod
    def whole(self, steps: list[list[Step]]) -> Mapping[str, object]:
        """`steps` has a list for each choice."""

    @abstractmethod
    def chunks(self, step: Step) -> Sequence[Chunk]: ...

    @abstractmethod
    def empty_chunk(self) -> Chunk: ...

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


class Generation(Endpoint[Body]):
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
            async with EventStream(send, timeline) as events:
                while latest:
                    for chunk in writer.chunks(latest):
                        events.add(
                            {**chunk, "usage": writer.usage()} if options and options.continuous_usage_stats else chunk
                        )
                    if not latest.finish_reason or len(choices.each) > 1:  # else it goes with the stream's end
                        await events.flush()
                    latest = await anext(steps, None)
                if last := {**({"usage": writer.usage()} if options else {}), **timeline()}:
                    events.add({**writer.empty_chunk(), **last})
