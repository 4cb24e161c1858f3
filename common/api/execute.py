"""The batch API: atomr-infer-core's `ExecuteBatch`, and the replies that its clients read."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from common.api.fields import (
    MAX_MESSAGES,
    MAX_PARTS,
    U64,
    CacheSalt,
    MaxTokens,
    MediaData,
    Penalty,
    Seconds,
    Stops,
    Strict,
    Temperature,
    TopP,
    Usage,
)
from common.api.native import Failure, PriorityName


class Text(Strict):
    type: Literal["text"] = "text"
    text: str


class ImageBase64(Strict):
    type: Literal["image_base64"] = "image_base64"
    mime: str
    data: MediaData


class ImageUrl(Strict):
    type: Literal["image_url"] = "image_url"
    url: MediaData


_Part = Annotated[Text | ImageBase64 | ImageUrl, Field(discriminator="type")]


class ExecuteMessage(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Field(max_length=MAX_PARTS, fail_fast=True)]


class ExecuteSampling(Strict):
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: int | None = Field(default=None, ge=0, lt=2**32)
    max_tokens: MaxTokens | None = None
    stop: Stops = Field(default_factory=list)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: U64 | None = None


class ExecuteBatch(Strict):
    request_id: str = Field(max_length=1024)
    model: str
    messages: list[ExecuteMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    sampling: ExecuteSampling = ExecuteSampling()
    stream: bool = False
    estimated_tokens: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """Input plus maximum output. It is taken from the key's tokens per minute, and settled afterwards."""
    priority: PriorityName | None = None
    deadline_s: Seconds | None = None
    cache_salt: CacheSalt | None = None


class ExecuteChunk(BaseModel):
    request_id: str
    text_delta: str
    finish_reason: Literal["stop", "length", "error"] | None = None
    usage: Usage | None = None
    error: Failure | None = None


class ExecuteReply(BaseModel):
    request_id: str
    text: str
    usage: Usage
    finish_reason: Literal["stop", "length"]
