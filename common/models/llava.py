"""LLaVA 1.5: an image is scaled and cropped to one square."""

import torch

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.models.family import Family, ImagePlan, ProcessedItem, ProcessedPiece, ProcessingSpec, Processor
from common.models.features import as_features, check_aspect_ratio, normalized, read_squares
from common.models.towers import load_parts
from common.models.weights import Weights
from common.wire import Modality

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


def _rows(checkpoint: Checkpoint) -> int:
    vision = checkpoint.config.vision_config
    tokens: int = (vision.image_size // vision.patch_size) ** 2 + _CLASS_TOKENS[vision.model_type]
    return tokens - int(checkpoint.config.vision_feature_select_strategy == "default")


class LlavaProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._rows = _rows(checkpoint)
        self._edge: int = checkpoint.config.vision_config.image_size
        super().__init__(checkpoint)
        self.markers = {Modality.IMAGE: self.reference.image_token}
        self.placeholders = [self.reference.image_token]

    def plan_image(self, height: int, width: int, spec: ProcessingSpec) -> ImagePlan:
        check_aspect_ratio(height, width)
        short = min(height, width)
        return ImagePlan(self._edge * height // short, self._edge * width // short, self._rows)

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        check_aspect_ratio(*picture.shape[1:])
        raw = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
        (square,) = self.reference.image_processor([picture], **raw)["pixel_values"]
        return ProcessedItem(self.reference.image_token, [ProcessedPiece(as_features(square), self._rows)])


class LlavaTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._model = load_parts(checkpoint, weights, compute, "vision_tower", "multi_modal_projector")
        self._images = checkpoint.processor.image_processor
        self._compute = compute
        if getattr(self._model.vision_tower, "use_head", False):
            self._model.vision_tower.use_head = False  # SigLIP's pooling, which LLaVA does not use

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        squares = upload(read_squares(features, self._model.config.vision_config.image_size), self._compute.device)
        pixels = normalized(squares, self._images).to(self._compute.activation_dtype)
        return list(self._model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output)


FAMILY = Family(LlavaTower, LlavaProcessor)
