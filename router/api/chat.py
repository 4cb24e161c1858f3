"""`POST /v1/chat/completions`."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.schema import ChatCompletionBody
from router.errors import RequestError
from router.generation import Answer

Steps = AsyncGenerator[tuple[str, Answer], None]


class ChatCompletions(Endpoint[ChatCompletionBody]):
    async def read(self, request: Request, held: ExitStack) -> ChatCompletionBody:
        body = await self.admission.read_json(request, held)
        try:  # this holds the event loop half as long as pydantic's parser
            fields = msgspec.json.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise RequestError(f"the body is not valid JSON: {error}") from error
        return ChatCompletionBody.model_validate(fields)

    async def answer(self, body: ChatCompletionBody, request: Request, send: Send) -> None:
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": body.model}
        async with aclosing(self.service.chat(body.to_request())) as steps:
            if body.stream:
                await _stream(body, head | {"object": "chat.completion.chunk"}, steps, send)
            else:
                completion = await _collect(body, head | {"object": "chat.completion"}, steps)
                await JSONResponse(completion)(request.scope, request.receive, send)


async def _collect(body: ChatCompletionBody, head: dict[str, Any], steps: Steps) -> dict[str, Any]:
    texts = []
    async for text, answer in steps:  # noqa: B007 (the last answer is used below)
        texts.append(text)
    choice = _choice(answer, message={"role": "assistant", "content": "".join(texts)})
    if body.return_token_ids:
        choice["token_ids"] = answer.token_ids
        head["prompt_token_ids"] = answer.prompt.token_ids
    return head | {"choices": [choice], "usage": _usage(answer)}


async def _stream(body: ChatCompletionBody, head: dict[str, Any], steps: Steps, send: Send) -> None:
    text, answer = await anext(steps)  # until the first token, a failure still gets its own status
    async with EventStream(send) as events:
        opening = head | {"choices": [_choice(None, delta={"role": "assistant", "content": ""})]}
        events.add(opening | {"prompt_token_ids": answer.prompt.token_ids} if body.return_token_ids else opening)
        while True:
            if text or answer.finish_reason or body.return_token_ids:
                choice = _choice(answer, delta={"content": text})
                if body.return_token_ids:
                    choice["token_ids"] = answer.token_ids[-1:]
                events.add(head | {"choices": [choice]})
            if answer.finish_reason:
                break
            await events.flush()
            text, answer = await anext(steps)
        if body.stream_options and body.stream_options.include_usage:
            events.add(head | {"choices": [], "usage": _usage(answer)})


def _choice(answer: Answer | None, **content: dict[str, str]) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": answer and answer.finish_reason}


def _usage(answer: Answer) -> dict[str, Any]:
    prompt_tokens, completion_tokens = len(answer.prompt.token_ids), len(answer.token_ids)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }
