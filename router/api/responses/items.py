"""The items of a request's `input`. Unknown keys are ignored, because clients send earlier output back whole."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from common.api.fields import MAX_PARTS, MediaData, SplitText
from common.wire import Modality
from router.api.files import file_part, no_stored_files
from router.api.messages import Detail, InputAudioPart, InputImage, RefusalPart, TextPart, or_bare_text
from router.errors import refusal
from router.request import ChatMessage, MediaRef, ToolCall

NO_STATE = "this server keeps no responses; send the whole conversation as input, with store set to false"


class InputFile(BaseModel):
    type: Literal["input_file"]
    file_data: MediaData | None = None
    file_url: str | None = None
    filename: str | None = None
    detail: Detail | None = None

    def internal(self, where: str) -> str | MediaRef:
        if self.file_data is not None:
            return file_part(self.file_data, self.filename, where, self.detail == "low")
        if self.file_url is None:
            raise no_stored_files(where)
        if self.file_url.startswith("data:"):
            return file_part(self.file_url, self.filename, where, self.detail == "low")
        return MediaRef(Modality.IMAGE, SplitText.of(self.file_url), self.detail == "low", where)


_Part = Annotated[TextPart | InputImage | InputFile | InputAudioPart | RefusalPart, Field(discriminator="type")]
_Parts = Annotated[list[_Part], Field(max_length=MAX_PARTS, fail_fast=True), or_bare_text(_Part)]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: _Parts


class Thought(BaseModel):
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Annotated[list[Thought], Field(max_length=MAX_PARTS, fail_fast=True)] | None = None
    summary: Annotated[list[Thought], Field(max_length=MAX_PARTS, fail_fast=True)] | None = None


class ItemReference(BaseModel):
    id: str


def _item_type(item: object) -> str | None:
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message"))


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_item_type),
]


def as_messages(items: list[Item]) -> Iterator[ChatMessage]:
    """The reasoning, text and calls of one turn are separate items, and one message to a template."""
    for is_output, run in groupby(enumerate(items), lambda each: _is_output(each[1])):
        if is_output:
            yield _assistant_message(list(run))
        else:
            yield from (_message(index, item) for index, item in run)


def _is_output(item: Item) -> bool:
    return isinstance(item, CallItem | ReasoningItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _assistant_message(run: list[tuple[int, Item]]) -> ChatMessage:
    parts: list[str | MediaRef] = []
    calls, thoughts = [], []
    for index, item in run:
        if isinstance(item, CallItem):
            calls.append(ToolCall(item.name, item.arguments, item.call_id))
        elif isinstance(item, ReasoningItem):
            thoughts += [thought.text for thought in item.content or item.summary or ()]
        else:
            parts += _message(index, item).parts
    return ChatMessage("assistant", parts, calls, "\n".join(thoughts))


def _message(index: int, item: Item) -> ChatMessage:
    if isinstance(item, ResultItem):
        return ChatMessage("tool", _parts(item.output, f"input[{index}].output"), tool_call_id=item.call_id)
    if isinstance(item, MessageItem):
        role = "system" if item.role == "developer" else item.role
        return ChatMessage(role, _parts(item.content, f"input[{index}].content"))
    raise refusal(f"input[{index}]", NO_STATE)


def _parts(parts: list[_Part], where: str) -> list[str | MediaRef]:
    return [part.internal(f"{where}[{number}]") for number, part in enumerate(parts)]
