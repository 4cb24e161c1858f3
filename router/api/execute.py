"""`POST /v1/execute`."""

from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from common.api.execute import ExecuteBatch, ExecuteChunk, ExecuteMessage, ExecuteReply, ImageUrl, Text
from common.api.fields import SplitText
from common.wire import Modality
from router.api.endpoint import Endpoint
from router.api.errors import as_failure
from router.api.events import LineStream
from router.api.qos import http_qos
from router.request import ChatMessage, ChatRequest, MediaRef, as_data_url


class Execute(Endpoint[ExecuteBatch]):
    """Run one `ExecuteBatch` of atomr-infer-core."""

    body_type = ExecuteBatch
    replies: ClassVar = {"application/json": ExecuteReply, LineStream.media_type: ExecuteChunk}

    async def answer(self, body: ExecuteBatch, request: Request, send: Send) -> None:
        def chunk(text: str, **fields: Any) -> object:
            return ExecuteChunk(request_id=body.request_id, text_delta=text, **fields).model_dump(exclude_none=True)

        def failed(error: Exception) -> object:
            return chunk("", finish_reason="error", usage=choices.usage, error=as_failure(error))

        chat = await self.offload(request, partial(_request, body, request))
        async with self.service.chat(chat) as choices, aclosing(choices.steps()) as steps:
            step = await anext(steps)  # until the first token, a failure still gets its own status
            if body.stream:
                async with LineStream(send, failed) as lines:
                    while not step.finish_reason:
                        if step.text:
                            lines.add(chunk(step.text))
                        if not step.has_more:
                            await lines.flush()
                        step = await anext(steps)
                    lines.add(chunk(step.text, finish_reason=step.finish_reason, usage=choices.usage))
                return
            text = step.text
            while not step.finish_reason:
                step = await anext(steps)
                text += step.text
        reply = ExecuteReply(
            request_id=body.request_id,
            text=text,
            usage=choices.usage,
            finish_reason="length" if step.finish_reason == "length" else "stop",
        )
        await JSONResponse(reply.model_dump())(request.scope, request.receive, send)


def _request(body: ExecuteBatch, request: Request) -> ChatRequest:
    return ChatRequest(
        qos=http_qos(request, body.priority, body.deadline_s, body.cache_salt, body.estimated_tokens),
        model=body.model,
        messages=[_message(message, index) for index, message in enumerate(body.messages)],
        max_tokens=body.sampling.max_tokens,
        sampling=body.sampling.model_dump(exclude={"max_tokens", "stop"}, exclude_none=True),
        stop=body.sampling.stop,
    )


def _message(message: ExecuteMessage, index: int) -> ChatMessage:
    if isinstance(message.content, str):
        return ChatMessage(message.role, [message.content])
    parts: list[str | MediaRef] = []
    for number, part in enumerate(message.content):
        if isinstance(part, Text):
            parts.append(part.text)
        else:  # the content tells its type
            url = SplitText.of(part.url) if isinstance(part, ImageUrl) else as_data_url(part.data)
            parts.append(MediaRef(Modality.IMAGE, url, False, f"messages[{index}].content[{number}]"))
    return ChatMessage(message.role, parts)
