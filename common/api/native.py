"""The native API. Its JSON is what Rust's serde derives: an enum's variant is a string, or an object's only key."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from common.api.fields import MAX_MESSAGES, U64, CacheSalt, MaxTokens, Stops, Strict, Temperature, TopP, Usage

DEFAULT_MAX_TOKENS = 512

PriorityName = Literal["Background", "Normal", "Interactive"]
ErrorKind = Literal[
    "Cancelled",
    "DeadlineUnmeetable",
    "UnknownModel",
    "InvalidRequest",
    "Overloaded",
    "RateLimited",
    "Unauthorized",
    "Internal",
]
_KINDS: dict[int, ErrorKind] = {
    401: "Unauthorized",
    403: "Unauthorized",
    404: "UnknownModel",
    429: "RateLimited",
    503: "Overloaded",
}


def error_kind(status: int, code: str | None) -> ErrorKind:
    """Of the error that HTTP reports in this way."""
    if code == "deadline_unmeetable":
        return "DeadlineUnmeetable"
    if code == "cancelled":
        return "Cancelled"
    return _KINDS.get(status, "InvalidRequest" if status < 500 else "Internal")


class ModelRef(Strict):
    name: str
    revision: str | None = None


class Message(Strict):
    role: Literal["System", "User", "Assistant"]
    content: str


class Prompt(Strict):
    Text: str | None = None
    Chat: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.Text is None) == (self.Chat is None):
            raise ValueError("it needs either Text or Chat")
        return self


class Sampling(Strict):
    max_tokens: MaxTokens | None = None
    """Default: 512, or as many as the context has room for."""
    temperature: Temperature = 0.7
    top_p: TopP = 0.95
    stop: Stops = Field(default_factory=list)
    seed: U64 | None = None


class Duration(Strict):
    secs: U64
    nanos: int = Field(default=0, ge=0, lt=2**32)


class Inference(Strict):
    model: ModelRef
    prompt: Prompt
    sampling: Sampling = Sampling()
    stream: bool = False
    priority: PriorityName | None = None
    deadline: Duration | None = None
    cache_salt: CacheSalt | None = None


class Failure(BaseModel):
    kind: ErrorKind
    message: str
    retry_after_s: int | None = None


class Tokens(BaseModel):
    text: str = ""
    finished: bool = False
    finish_reason: Literal["stop", "length", "error"] | None = None
    usage: Usage | None = None
    error: Failure | None = None


class Progress(BaseModel):
    done: int
    total: int
    message: str
