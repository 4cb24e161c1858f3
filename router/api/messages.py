"""The messages of OpenAI's chat completion request. An unknown key inside one is ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, field_validator

from common.api.fields import MAX_PARTS, MediaData, SplitText
from common.wire import Modality
from router.api.files import file_part, no_stored_files
from router.errors import refusal
from router.request import ChatMessage, MediaRef, ToolCall, as_data_url

_MAX_CALLS = 1024
Detail = Literal["auto", "low", "high", "original"]


def or_bare_text(part_type: Any) -> BeforeValidator:
    """For a list of parts, in whose place a string stands for one of text."""
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value, str | list[part_type]
    )


class MediaUrl(BaseModel):
    url: MediaData
    detail: Detail | None = None

    def ref(self, modality: Modality, where: str) -> MediaRef:
        return MediaRef(modality, SplitText.of(self.url), self.detail == "low", where)


_UrlOrBare = Annotated[
    MediaUrl,
    BeforeValidator(lambda value: {"url": value} if isinstance(value, str | SplitText) else value, MediaUrl | str),
]


class InputAudio(BaseModel):
    data: MediaData
    format: str | None = None
    """Ignored: the content tells."""


class File(BaseModel):
    file_data: MediaData | None = None
    file_id: str | None = None
    """Only a URL, as LiteLLM puts one here."""
    filename: str | None = None


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str

    def internal(self, where: str) -> str:
        return self.text


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def internal(self, where: str) -> str:
        return self.refusal


class ThinkingPart(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _UrlOrBare

    def internal(self, where: str) -> MediaRef:
        return self.image_url.ref(Modality.IMAGE, where)


class InputImage(BaseModel):
    type: Literal["input_image"]
    image_url: MediaData | None = None
    detail: Detail | None = None

    def internal(self, where: str) -> MediaRef:
        if self.image_url is None:
            raise no_stored_files(where)
        return MediaRef(Modality.IMAGE, SplitText.of(self.image_url), self.detail == "low", where)


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: _UrlOrBare

    def internal(self, where: str) -> MediaRef:
        return self.video_url.ref(Modality.VIDEO, where)


class AudioPart(BaseModel):
    type: Literal["audio_url"]
    audio_url: _UrlOrBare

    def internal(self, where: str) -> MediaRef:
        return self.audio_url.ref(Modality.AUDIO, where)


class InputAudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio

    def internal(self, where: str) -> MediaRef:
        return MediaRef(Modality.AUDIO, as_data_url(self.input_audio.data), False, where)


class FilePart(BaseModel):
    type: Literal["file"]
    file: File

    def internal(self, where: str) -> str | MediaRef:
        if self.file.file_data is not None:
            return file_part(self.file.file_data, self.file.filename, where)
        if self.file.file_id and "://" in self.file.file_id:
            return MediaRef(Modality.IMAGE, SplitText.of(self.file.file_id), False, where)
        raise no_stored_files(where)


Part = Annotated[
    TextPart | RefusalPart | ThinkingPart | ImagePart | InputImage | VideoPart | AudioPart | InputAudioPart | FilePart,
    Field(discriminator="type"),
]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class EarlierCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field(
        None,
        validate_default=True,
        max_length=MAX_PARTS,
        fail_fast=True,
        description="Only an assistant may leave it out.",
    )
    tool_calls: Annotated[list[EarlierCall], Field(max_length=_MAX_CALLS, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """Another name of `reasoning`."""
    function_call: Any = None
    """Refused, like `functions`."""

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _bare_text(cls, value: object, info: ValidationInfo) -> object:
        value = "" if value is None and info.data.get("role") == "assistant" else value
        value = [value] if isinstance(value, str) else value
        if not isinstance(value, list) or len(value) > MAX_PARTS:
            return value
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in value]

    @field_validator("tool_call_id", "name", "refusal", "reasoning", "reasoning_content", mode="before")
    @classmethod
    def _only_text(cls, value: object) -> object:
        """Some clients keep objects of their own under these keys."""
        return value if isinstance(value, str) else None

    @field_validator("tool_calls")
    @classmethod
    def _by_the_assistant(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("role") != "assistant":
            raise ValueError("only an assistant calls tools")
        return value

    def internal(self, index: int) -> ChatMessage:
        if self.function_call:
            raise refusal(f"messages[{index}].function_call", "it is not supported; send tool_calls")
        thoughts = [part.thinking for part in self.content if isinstance(part, ThinkingPart)]
        parts = [
            part.internal(f"messages[{index}].content[{number}]")
            for number, part in enumerate(self.content)
            if not isinstance(part, ThinkingPart)
        ]
        return ChatMessage(
            role="system" if self.role == "developer" else self.role,
            parts=[*filter(None, parts), self.refusal] if self.refusal else parts,
            tool_calls=[ToolCall(c.function.name, c.function.arguments, c.id or "") for c in self.tool_calls or ()],
            reasoning=self.reasoning or self.reasoning_content or "".join(thoughts),
            name=self.name,
            tool_call_id=self.tool_call_id,
        )
