"""Qwen2.5-VL: the pieces of a video touch, and their positions tell the time."""

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from common.models.family import Clip, Family, ProcessingSpec
from common.models.qwen_vision import QwenProcessor, QwenTower


class Qwen25VlProcessor(QwenProcessor):
    def frame_size(self, clip: Clip, frames: int, spec: ProcessingSpec, most_pixels: int) -> tuple[int, int]:
        pixels = self.video_pixel_range(frames, spec, most_pixels)
        height, width = smart_resize(clip.height, clip.width, self.cell, *pixels)
        return height, width

    def video_layout(self, clip: Clip, indices: list[int], pieces: int) -> tuple[str, list[int]]:
        piece_s = torch.tensor(self.vision.temporal_patch_size / clip.metadata(indices).sampled_fps)
        times = torch.arange(pieces) * (self.vision.tokens_per_second * piece_s)  # rounds as the model does
        return self.reference.video_token * pieces, times.long().tolist()


FAMILY = Family(QwenTower, Qwen25VlProcessor)
