"""Chooses and reads the frames of a video for a model with no adapter, and limits their size."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2.functional import resize
from transformers import Qwen2VLVideoProcessor, Qwen3VLVideoProcessor

from common.models.family import Clip, ProcessingSpec

_DEFAULT_FPS, _DEFAULT_MOST_FRAMES = 2, 32
_MOST_PIXELS = 1 << 27  # of all frames together, which the processor takes at once and turns into floats
_LOW_DETAIL_PIXELS = 256 * 256
_TRIAL_FRAMES = 2
_QWEN_FRAME_ROWS = 768

RowCounter = Callable[[list[torch.Tensor], list[int]], int]


class FrameSampler:
    def __init__(self, video_processor: Any = None) -> None:
        """Without a processor, frames are spread evenly."""
        self._videos = video_processor

    def sample(self, clip: Clip, spec: ProcessingSpec, count_rows: RowCounter) -> tuple[list[torch.Tensor], list[int]]:
        """The frames and their indices. Unless the client chose them, they are thinned out to fit the context."""
        indices = self._indices(clip, spec.options.num_frames, spec.options.fps)
        size = _frame_size(clip, len(indices), spec)
        blanks = [torch.zeros(3, *size, dtype=torch.uint8)] * _TRIAL_FRAMES
        frame_rows = count_rows(blanks, list(range(_TRIAL_FRAMES))) / _TRIAL_FRAMES
        fitting = max(_TRIAL_FRAMES, int(spec.video_rows / frame_rows) // _TRIAL_FRAMES * _TRIAL_FRAMES)
        if len(indices) > fitting and not (spec.options.num_frames or spec.options.fps):
            indices = [indices[index] for index in _spread(len(indices), fitting)]
        return [resize(frame, list(size)) for frame in clip.frames(indices)], indices

    def _indices(self, clip: Clip, count: int | None, fps: float | None) -> list[int]:
        """As the processor samples, unless it cannot, or ignores what the client asks for."""
        videos, duration_s = self._videos, clip.frame_count / clip.fps
        if count and fps:
            raise ValueError("give fps or num_frames, not both")
        if count or fps:
            wanted = count or math.ceil(duration_s * (fps or 0))
            own = (
                _own_choice(_without_defaults(videos), clip, count, fps) if videos and wanted < clip.frame_count else []
            )
            own = own if abs(len(own) - wanted) <= _TRIAL_FRAMES else []
        elif videos and videos.do_sample_frames:
            wanted = math.ceil(duration_s * videos.fps) if videos.fps else videos.num_frames or _DEFAULT_MOST_FRAMES
            own = _own_choice(videos, clip, None if videos.fps else videos.num_frames, videos.fps)
        else:
            wanted, own = min(math.ceil(duration_s * _DEFAULT_FPS), _DEFAULT_MOST_FRAMES), []
        if len(own) >= _TRIAL_FRAMES:
            return own
        return _spread(clip.frame_count, max(_TRIAL_FRAMES, min(wanted, clip.frame_count)))


def makers_pixel_cap(videos: Any, frames: int) -> int | None:
    """Qwen's makers limit each frame in their own preprocessing, which the published processor's config does not say.

    The cap is in the unit of this processor's `size`: Qwen3-VL's counts the pixels of all frames together.
    """
    if not isinstance(videos, Qwen2VLVideoProcessor | Qwen3VLVideoProcessor):
        return None
    frame_pixels: int = _QWEN_FRAME_ROWS * (videos.patch_size * videos.merge_size) ** 2
    return frame_pixels * frames if isinstance(videos, Qwen3VLVideoProcessor) else frame_pixels


def _own_choice(videos: Any, clip: Clip, count: int | None, fps: float | None) -> list[int]:
    """Empty if it fails, as many do for a clip with fewer frames than they want."""
    try:
        indices = videos.sample_frames(clip.metadata(), num_frames=count, fps=fps)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return []
    return list(np.asarray(indices, dtype=int).clip(0, clip.frame_count - 1).tolist())


def _without_defaults(videos: Any) -> Any:
    """Its own rate would clash with a number of frames, and the other way round."""
    plain = copy.copy(videos)
    plain.fps = plain.num_frames = None
    return plain


def _spread(total: int, count: int) -> list[int]:
    return list(np.linspace(0, total - 1, count).round().astype(int).tolist())


def _frame_size(clip: Clip, frames: int, spec: ProcessingSpec) -> tuple[int, int]:
    most = min(_MOST_PIXELS / frames, _LOW_DETAIL_PIXELS if spec.low_detail else math.inf)
    scale = min(1, math.sqrt(most / (clip.height * clip.width)))
    return max(1, round(clip.height * scale)), max(1, round(clip.width * scale))
