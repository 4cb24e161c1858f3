"""The internal requests that every API is translated into."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from common.api.fields import SplitText
from common.identity import Adapter, ModelId
from common.models.family import ProcessedPiece
from common.scheduling.prefix import MediaSpan, media_span
from common.scheduling.tenant import Tenant
from common.wire import Modality
from router.auth.limits import RateLimits
from router.budget import Claim
from router.placement.cache_index import prefix_keys


@dataclass(frozen=True)
class Qos:
    """Who asks, how urgently, and until when."""

    tenant: Tenant
    limits: RateLimits
    deadline_s: float | None = None
    estimated_tokens: int = 1
    salt: bytes = b""
    """Only requests with the same one share what is cached."""
    claim: Claim = field(default_factory=Claim)
    arrival_ns: int = field(default_factory=time.time_ns)
    arrival_s: float = field(default_factory=time.monotonic)

    @property
    def due_s(self) -> float | None:
        return None if self.deadline_s is None else self.arrival_s + self.deadline_s


@dataclass(frozen=True)
class MediaRef:
    modality: Modality
    url: SplitText
    low_detail: bool
    where: str
    """The part's place in the client's request, for error messages."""

    @property
    def kind(self) -> str:
        return self.modality.name.lower()


def as_data_url(base64: str | SplitText) -> SplitText:
    first, *rest = SplitText.of(base64).parts
    return SplitText([first if first.startswith("data:") else f"data:;base64,{first}", *rest])


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool

    @property
    def description_for_model(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: list[str | MediaRef]
    tool_calls: Sequence[ToolCall] = ()
    reasoning: str = ""
    name: str | None = None
    tool_call_id: str | None = None


@dataclass(frozen=True)
class Rendering:
    """How messages or a text become a prompt's tokens."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    add_special_tokens: bool | None = None
    """By default, a text gets the tokenizer's, and a chat only those of its template."""
    truncate_to: int | None = None
    """-1 for what the context leaves."""
    truncation_side: Literal["left", "right"] = "left"


@dataclass(frozen=True)
class AnswerFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    """A schema, a pattern, a list of strings, or a grammar in GBNF or Lark."""
    param: str
    """Its place in the client's request, for error messages."""


@dataclass(frozen=True)
class ChatRequest:
    qos: Qos
    model: str | None
    """None if the client leaves it to a server with one model."""
    messages: list[ChatMessage]
    max_tokens: int | None
    """None leaves it to `default_max_tokens` and the context."""
    sampling: dict[str, Any]
    """Those fields of `SamplingParams` that the client set."""
    stop: list[str] = field(default_factory=list)
    stop_token_ids: frozenset[int] = frozenset()
    """Besides the model's own."""
    keeps_stop: bool = False
    keeps_control_tokens: bool = False
    ignore_eos: bool = False
    bad_words: Sequence[str] = ()
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    texts: Sequence[str | list[int]] = ()
    """In place of messages: prompts that pass no chat template."""
    rendering: Rendering = field(default_factory=Rendering)
    default_max_tokens: int | None = None
    n: int = 1
    logprobs: int | None = None
    answer_format: AnswerFormat | None = None
    separates_reasoning: bool = False
    """Only an API that has a place for it does."""
    reasoning_budget: int | None = None
    tools: Sequence[Tool] = ()
    allowed_tools: frozenset[str] | None = None
    """The model is told of all tools, but may call only these."""
    must_call: bool = False
    parallel_calls: bool = True

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.allowed_tools is None or tool.name in self.allowed_tools]

    @property
    def choices(self) -> int:
        return self.n * max(1, len(self.texts))

    @property
    def has_media(self) -> bool:
        return any(isinstance(part, MediaRef) for message in self.messages for part in message.parts)


@dataclass(frozen=True)
class SpeechRequest:
    qos: Qos
    model: str | None
    file: IO[bytes]
    task: Literal["transcribe", "translate"]
    languages: Sequence[str]
    """Those that may be spoken. With none, any may."""
    hint: str
    is_timed: bool
    """Whether the model is asked when each segment begins and ends."""
    temperature: float
    seed: int | None
    sampling: dict[str, Any]
    """Those other fields of `SamplingParams` that the client set."""
    max_tokens: int | None
    """For each window."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Piece(ProcessedPiece):
    modality: Modality
    key: bytes


@dataclass(frozen=True)
class Prompt:
    model: ModelId
    token_ids: list[int]
    pieces: list[tuple[int, Piece]]
    """Each with the position of its first row."""
    mrope_positions: NDArray[np.int64] | None = None
    salt: bytes = b""
    adapter: Adapter | None = None

    @property
    def kv_scope(self) -> Hashable:
        """What its KV depends on besides tokens and media."""
        return self.model, self.salt, self.adapter and self.adapter.digest

    @property
    def media_end(self) -> int:
        return self.media_spans[-1].stop if self.pieces else 0

    @property
    def piece_keys(self) -> list[tuple[int, bytes]]:
        return [(position, piece.key) for position, piece in self.pieces]

    @cached_property
    def prefix_keys(self) -> list[int]:
        return prefix_keys(self.kv_scope, self.token_ids, self.piece_keys)

    @cached_property
    def media_spans(self) -> list[MediaSpan]:
        runs = ((piece.key, run) for start, piece in self.pieces for run in piece.ranges(start))
        return [media_span(key, run.start, run.stop, self.mrope_positions) for key, run in runs]

    @property
    def position_delta(self) -> int:
        """How far the rotary position of each later token lies from its index."""
        return 0 if self.mrope_positions is None else int(self.mrope_positions.max()) + 1 - len(self.token_ids)
