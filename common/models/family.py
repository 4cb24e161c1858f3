"""What an adapter file provides, as its `FAMILY`. docs/internals/adding-a-family.md shows how to write one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.identity import Features
from common.models.weights import Weights
from common.wire import Modality

FrameRate = Annotated[float, msgspec.Meta(gt=0, le=1000)]
FrameCount = Annotated[int, msgspec.Meta(ge=1, le=100_000)]


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """A family's subclass lists the `mm_processor_kwargs` that it allows."""


class TooManyRowsError(ValueError):
    """An item alone would not fit the context."""


@dataclass(frozen=True)
class ProcessingSpec:
    """How an item is to be processed. It is part of the item's cache key."""

    options: Any
    low_detail: bool
    max_rows: int
    """The context."""
    video_rows: int
    """What a video should stay within, if the family can scale its frames."""
    has_company: bool = False
    """Whether the request has further images. It is set only for a processor with `minds_company`."""

    def require(self, rows: int) -> None:
        """Call this before decoding what would only be refused."""
        if rows > self.max_rows:
            raise TooManyRowsError(f"it needs more than the limit of {self.max_rows} tokens")


@dataclass(frozen=True)
class ImagePlan:
    """The size that a processor scales a picture to, before it cuts or crops it, and the rows of all its pieces."""

    height: int
    width: int
    rows: int


@dataclass(frozen=True)
class Interleaving:
    """The stretch of a prompt from a piece's first row to its last, where other tokens lie between them."""

    token_ids: list[int]
    runs: list[range]


@dataclass(frozen=True, eq=False)
class ProcessedPiece:
    features: Features
    rows: int
    positions: NDArray[np.int64] | None = None
    """For M-RoPE: [3, tokens] of its stretch, from its origin. Pieces that touch in the prompt share their origin."""
    interleaving: Interleaving | None = None

    def ranges(self, start: int) -> list[range]:
        """The places of its rows in a prompt that has the first at `start`."""
        runs = self.interleaving.runs if self.interleaving else [range(self.rows)]
        return [range(start + run.start, start + run.stop) for run in runs]


@dataclass(frozen=True)
class ProcessedItem:
    """A media item, cut into the smallest pieces that the tower encodes alone."""

    text: str
    """What replaces the item's marker in the prompt. It holds a placeholder once for each piece."""
    pieces: list[ProcessedPiece]


@dataclass(frozen=True)
class Clip:
    """A video at a constant frame rate, as a player shows it."""

    frame_count: int
    fps: float
    height: int
    width: int
    frames: Callable[[Sequence[int]], Iterator[torch.Tensor]]
    """Decodes the frames with these ascending indices, one at a time. It can be called once."""

    def metadata(self, indices: Sequence[int] = ()) -> Any:
        from transformers.video_utils import VideoMetadata

        duration_s = self.frame_count / self.fps
        return VideoMetadata(self.frame_count, self.fps, duration=duration_s, frames_indices=list(indices) or None)


class Processor:
    """The router's half of a family. It has a `process_` method for each modality in `markers`.

    They run in worker threads, and raise ValueError for what the model cannot take. Pictures are uint8 [3, H, W].
    """

    options: ClassVar[type[Options]] = Options
    markers: Mapping[Modality, str]
    """The text that the chat template writes for an item."""
    placeholders: Sequence[str]
    """The tokens that embedding rows replace."""
    video_template: str | None = None
    """The chat template for chats with a video, if the usual one has no place for it."""
    minds_company = False
    """Whether it cuts an image otherwise when that is not the only one."""
    adds_special_tokens = True
    """Whether a chat gets the tokenizer's BOS token, if its template has written none."""
    sample_rate: int
    window_samples: int

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.reference = checkpoint.processor
        self.lacking: Mapping[Modality, str] = {}
        """Modalities that the model has and we cannot serve, each with the reason."""

    def numbered(self, text: str, earlier: int) -> str:
        """An item's text, in a chat that has so many items of its modality before it."""
        return text

    def plan_image(self, height: int, width: int, spec: ProcessingSpec) -> ImagePlan:
        """What `process_image` would do. A document's pages are counted by it, and a PDF's are rendered at its size."""
        raise NotImplementedError

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        raise NotImplementedError

    def process_video(self, clip: Clip, spec: ProcessingSpec) -> ProcessedItem:
        raise NotImplementedError

    def process_audio(self, windows: Iterator[torch.Tensor], spec: ProcessingSpec) -> ProcessedItem:
        """The windows are float32 mono at `sample_rate`, cut at pauses, and at most `window_samples` long."""
        raise NotImplementedError


Tower = Callable[[list[Features]], list[torch.Tensor]]
"""The encode node's half: an embedding for each piece. Raises ValueError for features of the wrong form."""


@dataclass(frozen=True)
class Family:
    tower: Callable[[Checkpoint, Weights, Compute], Tower]
    processor: Callable[[Checkpoint], Processor] | None
    """None for a model that does not chat."""


def family_of(checkpoint: Checkpoint) -> Family:
    family: Family = import_module(f"common.models.{checkpoint.architecture.family}").FAMILY
    return family
