"""The one internal request that every API is translated into."""

from dataclasses import dataclass, field
from typing import Any

from common.models.identity import ModelId
from common.wire import Modality, Tensor


@dataclass(frozen=True)
class ImageRef:
    url: str
    low_detail: bool
    where: str
    """The part's place in the client's request, for error messages."""


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: list[str | ImageRef]


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[ChatMessage]
    max_tokens: int | None
    """None leaves it to the context."""
    sampling: dict[str, Any]
    """Those fields of `SamplingParams` that the client set."""
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Piece:
    modality: Modality
    key: bytes
    features: Tensor
    rows: int


@dataclass(frozen=True)
class Prompt:
    model: ModelId
    token_ids: list[int]
    pieces: list[tuple[int, Piece]]
    """Each with the position of its first row."""
