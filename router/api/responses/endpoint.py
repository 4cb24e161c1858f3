"""`POST /v1/responses`."""

import secrets
import time
from collections.abc import Mapping
from itertools import count
from typing import Any, ClassVar

from router.api.blocks import Block, BlockEndpoint, BlockWriter, Event
from router.api.errors import as_request_error, error_body
from router.api.responses.replies import OutputItem, OutputPart, Response, ResponseEvent, ResponseUsage, Status
from router.api.responses.schema import ResponsesBody
from router.generation.choices import Choices

_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"}
_REPEATED |= {"text", "tool_choice", "tools", "top_p"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class Responses(BlockEndpoint[ResponsesBody]):
    """Answer a conversation in OpenAI's Responses API. No response is kept."""

    body_type = ResponsesBody
    replies: ClassVar = {"application/json": Response, "text/event-stream": ResponseEvent}

    def writer(self, body: ResponsesBody, choices: Choices) -> BlockWriter:
        return _ResponseWriter(body, choices)


class _ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, choices: Choices) -> None:
        super().__init__(choices)
        self._id, self._created = f"resp_{body.request_id or secrets.token_hex(12)}", int(time.time())
        self._model = body.model or choices.model.id.name
        self._settings = body.model_dump(include=_REPEATED, by_alias=True)
        self._numbers = count()

    def begin(self) -> None:
        self._emit("created", response=self.whole())
        self._emit("in_progress", response=self.whole())

    def open(self, block: Block) -> None:
        self._emit("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
        if block.kind != "call":
            self._emit("content_part.added", **_place(block), part=_part(block))

    def grow(self, block: Block, text: str) -> None:
        self._emit_text(block, "delta", delta=text)

    def close(self, block: Block) -> None:
        if block.kind == "call":
            self._emit_text(block, "done", name=block.name, arguments=block.text)
        else:
            self._emit_text(block, "done", text=block.text)
            self._emit("content_part.done", **_place(block), part=_part(block))
        self._emit("output_item.done", output_index=block.index, item=self._closed_item(block))

    def end(self) -> None:
        self._emit(self._status, response=self.whole())

    def failure(self, error: Exception) -> Event:
        """OpenAI's reference has the error's fields in the event, and its clients look for them under `error`."""
        body = error_body(as_request_error(error))
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def whole(self) -> Mapping[str, Any]:
        response = Response(
            id=self._id,
            object="response",
            created_at=self._created,
            model=self._model,
            system_fingerprint=self.choices.model.id.public_revision,
            status=self._status,
            error=None,
            incomplete_details={"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            output=list(map(self._closed_item, self.blocks)),
            usage=self._usage() if self.last_step else None,
            store=False,
        )
        return {**response, **self._settings}

    @property
    def _status(self) -> Status:
        if self.last_step is None:
            return "in_progress"
        return "incomplete" if self.last_step.finish_reason == "length" else "completed"

    def _closed_item(self, block: Block) -> OutputItem:
        return _item(block, self._status if self.last_step and block is self.blocks[-1] else "completed")

    def _usage(self) -> ResponseUsage:
        usage = self.choices.usage
        return {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.choices.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }

    def _emit_text(self, block: Block, stage: str, **fields: str) -> None:
        logprobs: dict[str, list[object]] = {"logprobs": []} if block.kind == "text" else {}
        self._emit(f"{_EVENTS[block.kind]}.{stage}", **_place(block), **fields, **logprobs)

    def _emit(self, name: str, /, **fields: object) -> None:
        self.emit({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> dict[str, object]:
    place: dict[str, object] = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> OutputPart:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: Status) -> OutputItem:
    id_, content = _item_id(block), [] if status == "in_progress" else [_part(block)]
    if block.kind == "text":
        return {"type": "message", "id": id_, "status": status, "role": "assistant", "content": content}
    if block.kind == "reasoning":
        return {"type": "reasoning", "id": id_, "status": status, "summary": [], "content": content}
    return {
        "type": "function_call",
        "id": id_,
        "status": status,
        "call_id": f"call_{block.id}",
        "name": block.name,
        "arguments": block.text,
    }
