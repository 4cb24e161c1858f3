"""`POST /v1/messages` and `/v1/messages/count_tokens`."""

import secrets
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import msgspec
from starlette.requests import Request
from starlette.types import Send

from router.api.anthropic.replies import AssistantMessage, Content, Ending, MessageEvent, MessageUsage, TokenCount
from router.api.anthropic.schema import CountTokensBody, MessagesBody
from router.api.blocks import Block, BlockEndpoint, BlockWriter, Event
from router.api.endpoint import Endpoint
from router.api.errors import anthropic_error_body, as_request_error
from router.api.whole_reply import encode_reply, send_reply
from router.generation.choices import Choices

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockEndpoint[MessagesBody]):
    """Answer a conversation in Anthropic's Messages API."""

    body_type = MessagesBody
    replies: ClassVar = {"application/json": AssistantMessage, "text/event-stream": MessageEvent}

    def writer(self, body: MessagesBody, choices: Choices) -> BlockWriter:
        return _MessageWriter(body, choices)


class CountTokens(Endpoint[CountTokensBody]):
    """Count the tokens of a conversation's prompt, with its tools and media."""

    body_type = CountTokensBody
    replies: ClassVar = {"application/json": TokenCount}

    async def answer(self, body: CountTokensBody, request: Request, send: Send) -> None:
        _, prompt, _ = await self.service.tokenize(await self.offload(request, partial(body.to_request, request)))
        await send_reply(encode_reply(TokenCount(input_tokens=len(prompt.token_ids))), send)


class _MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, choices: Choices) -> None:
        super().__init__(choices)
        self._id = f"msg_{body.request_id or secrets.token_hex(12)}"
        self._body = body

    def begin(self) -> None:
        self.emit({"type": "message_start", "message": self.whole()})

    def open(self, block: Block) -> None:
        self.emit({"type": "content_block_start", "index": block.index, "content_block": _content(block)})

    def grow(self, block: Block, text: str) -> None:
        type_, key = _DELTAS[block.kind]
        self.emit({"type": "content_block_delta", "index": block.index, "delta": {"type": type_, key: text}})

    def close(self, block: Block) -> None:
        self.emit({"type": "content_block_stop", "index": block.index})

    def end(self) -> None:
        self.emit({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        self.emit({"type": "message_stop"})

    def failure(self, error: Exception) -> Event:
        return anthropic_error_body(as_request_error(error))

    def whole(self) -> AssistantMessage:
        model = self.choices.model.id
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._body.model or model.name,
            "system_fingerprint": model.public_revision,
            "content": list(map(_content, self.blocks)),
            "usage": self._usage(),
            **self._ending(),
        }

    def _ending(self) -> Ending:
        if (step := self.last_step) is None:
            return Ending(stop_reason=None, stop_sequence=None)
        if step.finish_reason == "tool_calls":
            return Ending(stop_reason="tool_use", stop_sequence=None)
        if step.finish_reason == "length":
            is_as_asked = self.choices.usage.output_tokens == self._body.max_tokens
            return Ending(
                stop_reason="max_tokens" if is_as_asked else "model_context_window_exceeded", stop_sequence=None
            )
        if isinstance(step.stop_reason, str):
            return Ending(stop_reason="stop_sequence", stop_sequence=step.stop_reason)
        return Ending(stop_reason="end_turn", stop_sequence=None)

    def _usage(self) -> MessageUsage:
        usage = self.choices.usage
        return {
            "input_tokens": usage.input_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }


def _content(block: Block) -> Content:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # clients send it back only if it has a signature, which we never check
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    arguments: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):  # it has just begun, or was cut short
        arguments = msgspec.json.decode(block.text, type=dict)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
