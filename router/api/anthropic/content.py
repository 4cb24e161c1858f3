"""A request's messages and their blocks. Unknown keys, such as `cache_control`, are ignored."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from common.api.fields import MAX_PARTS, MediaData, SplitText
from common.wire import Modality
from router.api.files import no_stored_files, set_apart, whole_text
from router.api.messages import or_bare_text
from router.errors import refusal
from router.request import ChatMessage, MediaRef, ToolCall, as_data_url

Parts = list[str | MediaRef]
_Bounded = Field(max_length=MAX_PARTS, fail_fast=True)


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def parts(self, where: str) -> Parts:
        return [self.text]


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: MediaData

    def parts(self, where: str) -> Parts:
        return [MediaRef(Modality.IMAGE, as_data_url(self.data), False, where)]


class UrlSource(BaseModel):
    type: Literal["url"]
    url: MediaData

    def parts(self, where: str) -> Parts:
        return [MediaRef(Modality.IMAGE, SplitText.of(self.url), False, where)]


class FileSource(BaseModel):
    type: Literal["file"]

    def parts(self, where: str) -> Parts:
        raise no_stored_files(where)


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Base64Source | UrlSource | FileSource = Field(discriminator="type")

    def parts(self, where: str) -> Parts:
        return self.source.parts(where)


class TextSource(BaseModel):
    type: Literal["text"]
    data: MediaData

    def parts(self, where: str) -> Parts:
        return [set_apart(whole_text(self.data, where), None)]


_TextOrImage = Annotated[TextBlock | ImageBlock, Field(discriminator="type")]


class ContentSource(BaseModel):
    type: Literal["content"]
    content: Annotated[list[_TextOrImage], _Bounded, or_bare_text(_TextOrImage)]

    def parts(self, where: str) -> Parts:
        return [part for block in self.content for part in block.parts(where)]


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: Base64Source | UrlSource | FileSource | TextSource | ContentSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None
    citations: dict[str, Any] | None = None

    def parts(self, where: str) -> Parts:
        if self.citations and self.citations.get("enabled"):
            raise refusal(f"{where}.citations", "they are not supported")
        heading = [set_apart(self.context or "", self.title)] if self.context or self.title else []
        return [*heading, *self.source.parts(where)]


class SearchResultBlock(BaseModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: Annotated[list[TextBlock], _Bounded]

    def parts(self, where: str) -> Parts:
        return [set_apart("\n".join(block.text for block in self.content), f"{self.title} ({self.source})")]


_Shown = Annotated[TextBlock | ImageBlock | DocumentBlock | SearchResultBlock, Field(discriminator="type")]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Shown], _Bounded, or_bare_text(_Shown)] | None = None
    is_error: bool | None = None

    def message(self, where: str) -> ChatMessage:
        blocks = enumerate(self.content or ())
        parts = [part for number, block in blocks for part in block.parts(f"{where}.content[{number}]")]
        return ChatMessage("tool", ["Error: ", *parts] if self.is_error else parts, tool_call_id=self.tool_use_id)


_Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], _Bounded, or_bare_text(_Block)]

    def messages(self, index: int) -> Iterator[ChatMessage]:
        """Each result of a tool is a message of its own, before the rest."""
        parts: Parts = []
        calls, thoughts, has_results = [], [], False
        for number, block in enumerate(self.content):
            where = f"messages[{index}].content[{number}]"
            if isinstance(block, ToolResultBlock):
                has_results = True
                yield block.message(where)
            elif isinstance(block, ToolUseBlock):
                if self.role != "assistant":
                    raise refusal(where, "only an assistant calls tools")
                calls.append(ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id))
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            else:
                parts += block.parts(where)
        if parts or calls or not has_results:
            yield ChatMessage(self.role, parts, calls, "".join(thoughts))
