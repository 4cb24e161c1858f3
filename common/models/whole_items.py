"""What the general family and vLLM's share: they call a model's own processor on one item, which is then one piece."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

import msgspec
import torch
from PIL import Image

from common.models.family import (
    Clip,
    FrameCount,
    FrameRate,
    ImagePlan,
    Options,
    ProcessedItem,
    ProcessedPiece,
    ProcessingSpec,
    Processor,
)
from common.models.features import check_aspect_ratio
from common.models.frames import FrameSampler

DEFAULT_WINDOW_S = 30
_BEFORE, _AFTER = "Before:", ":after"  # what the processor adds outside these belongs to the prompt, not the item
_LOW_DETAIL_EDGE = 448
_PLANS_KEPT = 256


class VideoOptions(Options):
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None


class WholeItemProcessor(Processor):
    """A subclass has `process_image`, `process_frames` and `process_window`."""

    frames: FrameSampler

    def process_frames(
        self, clip: Clip, frames: list[torch.Tensor], indices: list[int], spec: ProcessingSpec
    ) -> ProcessedItem:
        raise NotImplementedError

    def process_window(self, window: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        raise NotImplementedError

    def plan_image(self, height: int, width: int, spec: ProcessingSpec) -> ImagePlan:
        """A processor does not tell its size, so a page is rendered at its own."""
        height, width = _limited_size(height, width, spec)
        return ImagePlan(height, width, self._image_rows(height, width, msgspec.json.encode(spec.options)))

    def process_video(self, clip: Clip, spec: ProcessingSpec) -> ProcessedItem:
        def count_rows(frames: list[torch.Tensor], indices: list[int]) -> int:
            return self.process_frames(clip, frames, indices, spec).pieces[0].rows

        check_aspect_ratio(clip.height, clip.width)
        return self.process_frames(clip, *self.frames.sample(clip, spec, count_rows), spec)

    def process_audio(self, windows: Iterator[torch.Tensor], spec: ProcessingSpec) -> ProcessedItem:
        """Each window is an item to the processor, which might cut off a longer sound."""
        text, pieces = "", list[ProcessedPiece]()
        for window in windows:
            item = self.process_window(window, spec)
            text, pieces = text + item.text, pieces + item.pieces
            spec.require(sum(piece.rows for piece in pieces))
        return ProcessedItem(text, pieces)

    def as_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> Image.Image:
        height, width = _limited_size(picture.shape[1], picture.shape[2], spec)
        return Image.fromarray(picture.permute(1, 2, 0).numpy()).resize((width, height))

    @cached_property
    def _image_rows(self) -> Callable[[int, int, bytes], int]:
        def count(height: int, width: int, options: bytes) -> int:
            spec = ProcessingSpec(msgspec.json.decode(options, type=self.options), False, 2**31, 0)
            return self.process_image(torch.zeros(3, height, width, dtype=torch.uint8), spec).pieces[0].rows

        return lru_cache(_PLANS_KEPT)(count)


def framed(marker: str) -> str:
    return _BEFORE + marker + _AFTER


def unframed(text: str) -> str:
    """What has become of the marker that `framed` was given."""
    return text.partition(_BEFORE)[2].rpartition(_AFTER)[0]


def _limited_size(height: int, width: int, spec: ProcessingSpec) -> tuple[int, int]:
    check_aspect_ratio(height, width)
    scale = min(1, _LOW_DETAIL_EDGE / max(height, width)) if spec.low_detail else 1
    return round(height * scale), round(width * scale)
