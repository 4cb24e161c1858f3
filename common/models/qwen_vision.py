"""What Qwen2.5-VL and Qwen3-VL share: an image of any shape is one piece, and so is each pair of frames."""

from abc import ABC, abstractmethod
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.transforms.v2.functional import resize
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.kernels.modules import accelerate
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
from common.models.features import as_features, normalized
from common.models.frames import makers_pixel_cap
from common.models.lean_vision import LeanVision
from common.models.towers import load_parts
from common.models.weights import Weights
from common.wire import Modality, Tensor

_LOW_DETAIL_ROWS = 64  # the processors allow as few as 4, in which nothing can be made out
_DEFAULT_FPS = 2.0

_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


class _Size(Options):
    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class _Options(Options):
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    size: _Size = msgspec.field(default_factory=_Size)
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None

    def __post_init__(self) -> None:
        if self.fps and self.num_frames:
            raise ValueError("give fps or num_frames, not both")


class QwenProcessor(Processor, ABC):
    options = _Options

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = checkpoint.config.vision_config
        self.cell: int = self.vision.patch_size * self.vision.spatial_merge_size
        """The edge of the square of pixels that becomes one row."""
        self.placeholders = self.reference.image_token, self.reference.video_token
        self.markers = dict(zip((Modality.IMAGE, Modality.VIDEO), self.placeholders, strict=True))

    @abstractmethod
    def frame_size(self, clip: Clip, frames: int, spec: ProcessingSpec, most_pixels: int) -> tuple[int, int]:
        """Height and width for that many frames, each with at most about `most_pixels`."""

    @abstractmethod
    def video_layout(self, clip: Clip, indices: list[int], pieces: int) -> tuple[str, list[int]]:
        """The video's text, and each piece's place on M-RoPE's time axis."""

    def pixel_range(self, processor: Any, spec: ProcessingSpec, most: int | None = None) -> tuple[int, int]:
        options = spec.options
        low = options.min_pixels or options.size.shortest_edge or processor.size["shortest_edge"]
        high = options.max_pixels or options.size.longest_edge or processor.size["longest_edge"]
        high = min(high, most or high)
        return min(low, high), high

    def video_pixel_range(self, frames: int, spec: ProcessingSpec, most: int) -> tuple[int, int]:
        videos, options = self.reference.video_processor, spec.options
        if not (options.max_pixels or options.size.longest_edge):
            most = min(most, max(makers_pixel_cap(videos, frames) or most, options.min_pixels or 0))
        return self.pixel_range(videos, spec, most)

    def plan_image(self, height: int, width: int, spec: ProcessingSpec) -> ImagePlan:
        images = self.reference.image_processor
        pixels = self.pixel_range(images, spec, _LOW_DETAIL_ROWS * self.cell**2 if spec.low_detail else None)
        height, width = smart_resize(height, width, self.cell, *pixels)
        return ImagePlan(height, width, height * width // self.cell**2)

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        plan = self.plan_image(picture.shape[1], picture.shape[2], spec)
        spec.require(plan.rows)
        positions = self._positions(0, plan.height, plan.width)
        features = as_features(_resized(picture, (plan.height, plan.width), self.reference.image_processor))
        return ProcessedItem(self.reference.image_token, [ProcessedPiece(features, plan.rows, positions)])

    def process_video(self, clip: Clip, spec: ProcessingSpec) -> ProcessedItem:
        videos, group = self.reference.video_processor, self.vision.temporal_patch_size
        indices = self._sample(clip, spec.options)
        count = -(-len(indices) // group)
        most_rows = max(1, min(spec.video_rows // count, _LOW_DETAIL_ROWS if spec.low_detail else spec.max_rows))
        height, width = self.frame_size(clip, len(indices), spec, most_rows * self.cell**2)
        rows = height * width // self.cell**2
        spec.require(count * rows)
        frames = (_resized(frame, (height, width), videos) for frame in clip.frames(_padded(indices, group)))
        text, times = self.video_layout(clip, indices, count)
        pieces = [
            ProcessedPiece(as_features(torch.stack(together)), rows, self._positions(time, height, width))
            for time, *together in zip(times, *[frames] * group, strict=True)
        ]
        return ProcessedItem(text, pieces)

    def _positions(self, time: int, height: int, width: int) -> NDArray[np.int64]:
        places = np.indices((1, height // self.cell, width // self.cell), np.int64).reshape(3, -1)
        places[0] = time
        return places

    def _sample(self, clip: Clip, options: _Options) -> list[int]:
        videos, group = self.reference.video_processor, self.vision.temporal_patch_size
        if clip.frame_count < group:
            return _padded(list(range(clip.frame_count)), group)
        if options.num_frames:
            wish: dict[str, float] = {
                "num_frames": min(max(options.num_frames, group), clip.frame_count // group * group)
            }
        else:
            wish = {"fps": options.fps or videos.fps or _DEFAULT_FPS}
        return [min(index, clip.frame_count - 1) for index in videos.sample_frames(clip.metadata(), **wish).tolist()]


def _padded(indices: list[int], group: int) -> list[int]:
    return indices + indices[-1:] * (-len(indices) % group)


def _resized(picture: torch.Tensor, size: tuple[int, int], processor: Any) -> torch.Tensor:
    out: torch.Tensor = resize(picture, list(size), pil_torch_interpolation_mapping[processor.resample])
    return out


class QwenTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._visual = load_parts(checkpoint, weights, compute, "visual").visual
        self._config, self._processor, self._compute = checkpoint.config.vision_config, checkpoint.processor, compute
        # The patch embedding is a 3D convolution with one step, for which torch has only slow kernels.
        convolution = self._visual.patch_embed.proj
        linear = torch.nn.Linear(convolution.weight[0].numel(), len(convolution.weight), device="meta")
        linear.weight, linear.bias = torch.nn.Parameter(convolution.weight.flatten(1), False), convolution.bias
        self._visual.patch_embed = linear
        if compute.kernels:
            accelerate(self._visual, compute.kernels)
        if compute.device.type == "cuda":
            self._visual = LeanVision(self._visual)

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        pictures = [each.main for each in features]
        patches = torch.cat([self._patches(picture) for picture in pictures]).to(self._compute.activation_dtype)
        patch = self._config.patch_size
        grids = torch.tensor([(1, p.shape[-2] // patch, p.shape[-1] // patch) for p in pictures], device=patches.device)
        out = self._visual(patches, grid_thw=grids, return_dict=True)
        rows = torch.cat([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())], dim=1)
        return list(rows.split((grids.prod(1) // self._config.spatial_merge_size**2).tolist()))

    def _patches(self, feature: Tensor) -> torch.Tensor:
        group, patch, merge = self._config.temporal_patch_size, self._config.patch_size, self._config.spatial_merge_size
        shape, cell = feature.shape, patch * merge
        if (
            feature.dtype != "uint8"
            or shape[:-2] not in ([3], [group, 3])
            or any(not n or n % cell for n in shape[-2:])
        ):
            raise ValueError(f"a picture, or {group} frames, must be uint8 with sides divisible by {cell}: {feature}")
        pixels = upload(torch.tensor(np.frombuffer(feature.data, np.uint8)), self._compute.device).view(shape)
        processor = self._processor.image_processor if len(shape) == 3 else self._processor.video_processor
        frames = normalized(pixels, processor).expand(group, *shape[-3:])
        cells = frames.reshape(group, 3, shape[-2] // cell, merge, patch, shape[-1] // cell, merge, patch)
        return cells.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(-1, 3 * group * patch * patch)
