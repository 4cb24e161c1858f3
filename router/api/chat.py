"""`POST /v1/chat/completions`, as a plain ASGI endpoint: it must notice a disconnect at any moment."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from router.api.errors import as_request_error, error_body, error_response
from router.api.schema import ChatCompletionBody
from router.errors import RequestError
from router.service import Answer, Service
from router.settings import ServingSettings

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_BODY_IDLE_TIMEOUT_S = 60

Steps = AsyncGenerator[tuple[str, Answer], None]


class ChatCompletions:
    def __init__(self, service: Service, settings: ServingSettings) -> None:
        self._service = service
        self._settings = settings
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._in_progress += 1
        try:
            if self._in_progress > self._settings.max_requests:
                message = f"the router is at its limit of {self._settings.max_requests} requests"
                raise RequestError(message, status=503, code="overloaded")
            body = ChatCompletionBody.model_validate_json(await self._read(Request(scope, receive)))
            work = asyncio.create_task(self._answer(body, scope, receive, send))
            disconnect = asyncio.ensure_future(receive())  # the body is read, so nothing else can come
            try:
                await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnect.cancel()
                work.cancel()
            with suppress(asyncio.CancelledError):
                await work
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)
        finally:
            self._in_progress -= 1

    async def _read(self, request: Request) -> bytearray:
        limit = self._settings.max_body_size
        too_large = RequestError(f"the body exceeds the limit of {limit} bytes", status=413, code="body_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body, loop = bytearray(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_BODY_IDLE_TIMEOUT_S) as timeout:
                async for chunk in request.stream():
                    timeout.reschedule(loop.time() + _BODY_IDLE_TIMEOUT_S)
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise RequestError(f"the body stalled for {_BODY_IDLE_TIMEOUT_S} s", status=408) from None
        return body

    async def _answer(self, body: ChatCompletionBody, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": body.model}
        async with aclosing(self._service.chat(body.to_request())) as steps:
            if body.stream:
                await _stream(body, head | {"object": "chat.completion.chunk"}, steps, send)
            else:
                completion = await _collect(body, head | {"object": "chat.completion"}, steps)
                await JSONResponse(completion)(scope, receive, send)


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
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    opening = head | {"choices": [_choice(None, delta={"role": "assistant", "content": ""})]}
    pending = _event(opening | {"prompt_token_ids": answer.prompt.token_ids} if body.return_token_ids else opening)
    try:
        while True:
            if text or answer.finish_reason or body.return_token_ids:
                choice = _choice(answer, delta={"content": text})
                if body.return_token_ids:
                    choice["token_ids"] = answer.token_ids[-1:]
                pending += _event(head | {"choices": [choice]})
            if answer.finish_reason:
                break
            if pending:
                await send({"type": "http.response.body", "body": pending, "more_body": True})
                pending = b""
            text, answer = await anext(steps)
        if body.stream_options and body.stream_options.include_usage:
            pending += _event(head | {"choices": [], "usage": _usage(answer)})
    except Exception as error:
        pending += _event(error_body(as_request_error(error)))
    await send({"type": "http.response.body", "body": pending + b"data: [DONE]\n\n"})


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


def _event(data: dict[str, Any]) -> bytes:
    return (
        b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"
    )  # ASCII: no reader splits a line in it
