"""Qwen3-VL: each piece of a video follows a timestamp in text, and embeddings carry deepstack levels."""

from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from common.config.checkpoint import Checkpoint
from common.models.family import Clip, Family, ProcessingSpec
from common.models.qwen_vision import QwenProcessor, QwenTower
from common.wire import Modality


class Qwen3VlProcessor(QwenProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        reference = self.reference
        self._wrapped = reference.vision_start_token + reference.video_token + reference.vision_end_token
        self.markers = {**self.markers, Modality.VIDEO: self._wrapped}

    def frame_size(self, clip: Clip, frames: int, spec: ProcessingSpec, most_pixels: int) -> tuple[int, int]:
        group = self.vision.temporal_patch_size
        # This processor's range counts the pixels of all frames together.
        pixels = self.video_pixel_range(frames, spec, most_pixels * (frames + -frames % group))
        height, width = smart_resize(frames, clip.height, clip.width, group, self.cell, *pixels)
        return height, width

    def video_layout(self, clip: Clip, indices: list[int], pieces: int) -> tuple[str, list[int]]:
        group = self.vision.temporal_patch_size
        groups = (indices[first : first + group] for first in range(0, len(indices), group))
        times_s = ((together[0] / clip.fps + together[-1] / clip.fps) / 2 for together in groups)
        return "".join(f"<{time_s:.1f} seconds>{self._wrapped}" for time_s in times_s), [0] * pieces


FAMILY = Family(QwenTower, Qwen3VlProcessor)
