"""The internal requests that every API is translated into."""

from dataclasses import dataclass, field
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from common.models.family import Grid
from common.models.identity import ModelId
from common.wire import Modality, Tensor


@dataclass(frozen=True)
class MediaRef:
    modality: Modality
    url: str
    low_detail: bool
    where: str
    """The part's place in the client's request, for error messages."""

    @property
    def kind(self) -> str:
        return self.modality.name.lower()


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: list[str | MediaRef]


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
class SpeechRequest:
    model: str
    file: IO[bytes]
    task: Literal["transcribe", "translate"]
    language: str | None
    hint: str
    temperature: float
    seed: int | None


@dataclass(frozen=True)
class Piece:
    modality: Modality
    key: bytes
    features: Tensor
    rows: int
    grid: Grid | None = None


@dataclass(frozen=True)
class Prompt:
    model: ModelId
    token_ids: list[int]
    pieces: list[tuple[int, Piece]]
    """Each with the position of its first row."""
    mrope_positions: NDArray[np.int64] | None = None

    @property
    def position_delta(self) -> int:
        """How far the rotary position of each later token lies from its index."""
        return 0 if self.mrope_positions is None else int(self.mrope_positions.max()) + 1 - len(self.token_ids)
