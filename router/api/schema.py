"""The body of OpenAI's chat completion request, with the extensions that vLLM's clients send.

An unknown field is refused: ignoring one that would change the result gives a wrong answer.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from common.wire import Modality
from router.request import ChatMessage, ChatRequest, MediaRef

_SAMPLING_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        """Some clients send every field that they know, as null."""
        return {name: field for name, field in value.items() if field is not None} if isinstance(value, dict) else value


class MediaUrl(_Strict):
    url: str
    detail: Literal["auto", "low", "high"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def ref(self, modality: Modality, where: str) -> MediaRef:
        return MediaRef(modality, self.url, self.detail == "low", where)


class InputAudio(_Strict):
    data: str
    format: str | None = None
    """Ignored: the content tells."""


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: MediaUrl


class AudioPart(BaseModel):
    type: Literal["audio_url"]
    audio_url: MediaUrl


class InputAudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


Part = TextPart | ImagePart | VideoPart | AudioPart | InputAudioPart


class Message(BaseModel):
    """Other keys are ignored, because clients send an earlier answer back with all its empty fields."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[Part, Field(discriminator="type")]]
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, value: object, info: ValidationInfo) -> object:
        value = "" if value is None and info.data.get("role") == "assistant" else value
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class TextFormat(_Strict):
    type: Literal["text"]


class ChatCompletionBody(_Strict):
    model: str
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(None, max_length=64)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    # Accepted only at the value that we implement.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: TextFormat | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["none", "auto"] | None = None
    modalities: list[Literal["text"]] | None = None
    # These do not change the result.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    parallel_tool_calls: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _bare_stop(cls, value: object) -> object:
        return ([value] if value else []) if isinstance(value, str) else value

    @field_validator("top_k")
    @classmethod
    def _all_tokens(cls, value: int) -> int:
        return max(0, value)

    @field_validator("tools")
    @classmethod
    def _no_tools(cls, value: list[Any]) -> list[Any]:
        if value:
            raise PydanticCustomError("unsupported", "this parameter is not supported")
        return value

    def to_request(self) -> ChatRequest:
        return ChatRequest(
            model=self.model,
            messages=[_message(message, index) for index, message in enumerate(self.messages)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            sampling=self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
            stop=self.stop or [],
            ignore_eos=bool(self.ignore_eos),
            processor_kwargs=self.mm_processor_kwargs or {},
        )


def _message(message: Message, index: int) -> ChatMessage:
    parts = [_part(part, f"messages[{index}].content[{number}]") for number, part in enumerate(message.content)]
    return ChatMessage("system" if message.role == "developer" else message.role, parts)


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
            return MediaRef(Modality.AUDIO, data if data.startswith("data:") else f"data:;base64,{data}", False, where)
