"""The messages of OpenAI's chat completion request."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, field_validator

from common.api.fields import MAX_PARTS, MediaData, SplitText, Strict
from common.wire import Modality
from router.request import ChatMessage, MediaRef, ToolCall, as_data_url

_MAX_CALLS = 1024


class MediaUrl(Strict):
    url: MediaData
    detail: Literal["auto", "low", "high"] | None = None

    def ref(self, modality: Modality, where: str) -> MediaRef:
        return MediaRef(modality, SplitText.of(self.url), self.detail == "low", where)


_UrlOrBare = Annotated[
    MediaUrl,
    BeforeValidator(lambda value: {"url": value} if isinstance(value, str | SplitText) else value, MediaUrl | str),
]


class InputAudio(Strict):
    data: MediaData
    format: str | None = None
    """Ignored: the content tells."""


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _UrlOrBare


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: _UrlOrBare


class AudioPart(BaseModel):
    type: Literal["audio_url"]
    audio_url: _UrlOrBare


class InputAudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


Part = Annotated[TextPart | ImagePart | VideoPart | AudioPart | InputAudioPart, Field(discriminator="type")]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class EarlierCall(BaseModel):
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BaseModel):
    """Other keys are ignored, because clients send an earlier answer back with all its empty fields."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field(
        None,
        validate_default=True,
        max_length=MAX_PARTS,
        fail_fast=True,
        description="Only an assistant may leave it out.",
    )
    tool_calls: Annotated[list[EarlierCall], Field(max_length=_MAX_CALLS, fail_fast=True)] | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _bare_text(cls, value: object, info: ValidationInfo) -> object:
        value = "" if value is None and info.data.get("role") == "assistant" else value
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @field_validator("tool_calls")
    @classmethod
    def _by_the_assistant(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("role") != "assistant":
            raise ValueError("only an assistant calls tools")
        return value

    def internal(self, index: int) -> ChatMessage:
        parts = [_part(part, f"messages[{index}].content[{number}]") for number, part in enumerate(self.content)]
        calls = [ToolCall(call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        return ChatMessage("system" if self.role == "developer" else self.role, parts, calls)


def _part(part: Part, where: str) -> str | MediaRef:
    match part:
        case TextPart():
            return part.text
        case ImagePart():
            return part.image_url.ref(Modality.IMAGE, where)
        case VideoPart():
            return part.video_url.ref(Modality.VIDEO, where)
        case AudioPart():
            return part.audio_url.ref(Modality.AUDIO, where)
        case InputAudioPart(input_audio=InputAudio(data=data)):
            return MediaRef(Modality.AUDIO, as_data_url(data), False, where)
