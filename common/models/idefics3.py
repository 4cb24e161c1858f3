"""SmolVLM and Idefics3: an image is cut into square tiles and an overview, and a video into frames."""

import math
import re
from typing import Annotated

import msgspec
import torch
from transformers.image_utils import SizeDict
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.models.family import (
    Clip,
    Family,
    FrameCount,
    FrameRate,
    ImagePlan,
    Options,
    ProcessedItem,
    ProcessedPiece,
    ProcessingSpec,
    Processor,
)
from common.models.features import as_features, normalized, read_squares
from common.models.towers import load_parts
from common.models.weights import Weights
from common.wire import Modality

_IMAGE, _BORDER, _OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"


class _Size(Options):
    longest_edge: Annotated[int, msgspec.Meta(ge=2, le=4096)]  # the image processor goes no higher


class _Options(Options):
    do_image_splitting: bool | None = None
    size: _Size | None = None
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None


class Idefics3Processor(Processor):
    options = _Options
    placeholders = (_IMAGE,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._rows: int = self.reference.image_seq_len
        self.markers = {Modality.IMAGE: _IMAGE}
        videos = getattr(self.reference, "video_processor", None)
        if videos and videos.fps and videos.num_frames:  # only checkpoints that were trained on video set these
            self.markers[Modality.VIDEO] = self.reference.video_token
            self.video_template = DEFAULT_CHAT_TEMPLATE

    def plan_image(self, height: int, width: int, spec: ProcessingSpec) -> ImagePlan:
        images, size = self.reference.image_processor, self._size(spec)
        if images.do_resize and size.longest_edge:
            height, width = get_resize_output_image_size(torch.empty(0, height, width), size.longest_edge)
        # The processor rounds the long side up to whole tiles, and then the short side at that scale.
        edge, aspect = images.max_image_size["longest_edge"], width / height
        along = math.ceil(max(height, width) / edge)
        across = math.ceil(int(along * edge / aspect if width >= height else along * edge * aspect) / edge)
        tiles = along * across if self._splits(spec) and along > 1 else 0
        return ImagePlan(height, width, (tiles + 1) * self._rows)

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        images = self.reference.image_processor
        if images.do_resize:  # the processor would first copy the whole picture twice
            picture = images.resize(picture[None], self._size(spec), images.resample)[0]
        out = images(
            [[picture]],
            do_image_splitting=self._splits(spec),
            return_row_col_info=True,
            input_data_format="channels_first",
            **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), False),
        )
        rows, columns = range(1, out["rows"][0][0] + 1), range(1, out["cols"][0][0] + 1)
        grid = "".join("".join(f"{_BORDER}<row_{r}_col_{c}>{_IMAGE}" for c in columns) + "\n" for r in rows)
        overview = f"{_BORDER}{_OVERVIEW}{_IMAGE}{_BORDER}"
        tiles = [ProcessedPiece(as_features(tile), self._rows) for tile in out["pixel_values"][0]]
        return ProcessedItem(f"{grid}\n{overview}" if grid else overview, tiles)

    def process_video(self, clip: Clip, spec: ProcessingSpec) -> ProcessedItem:
        videos, options = self.reference.video_processor, spec.options
        indices = videos.sample_frames(clip.metadata(), num_frames=options.num_frames, fps=options.fps).tolist()
        spec.require(len(indices) * self._rows)
        size = SizeDict(**dict(videos.size))
        frames = [as_features(videos.resize(frame[None], size, videos.resample)[0]) for frame in clip.frames(indices)]
        inputs = {"video_metadata": [clip.metadata(indices)], "pixel_values": torch.empty(0, len(indices))}
        text = self.reference.replace_video_token(inputs, 0)
        return ProcessedItem(
            re.sub(f"({_IMAGE})+", _IMAGE, text), [ProcessedPiece(frame, self._rows) for frame in frames]
        )

    def _size(self, spec: ProcessingSpec) -> SizeDict:
        return SizeDict(**(msgspec.to_builtins(spec.options.size) or dict(self.reference.image_processor.size)))

    def _splits(self, spec: ProcessingSpec) -> bool:
        wish = spec.options.do_image_splitting
        return (self.reference.image_processor.do_image_splitting if wish is None else wish) and not spec.low_detail


class Idefics3Tower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._model = load_parts(checkpoint, weights, compute, "vision_model", "connector")
        self._images = checkpoint.load_image_processor()
        self._compute = compute

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        tiles = upload(read_squares(features, self._images.max_image_size["longest_edge"]), self._compute.device)
        pixels = normalized(tiles, self._images).to(self._compute.activation_dtype)
        return list(self._model.connector(self._model.vision_model(pixel_values=pixels).last_hidden_state))


FAMILY = Family(Idefics3Tower, Idefics3Processor)
