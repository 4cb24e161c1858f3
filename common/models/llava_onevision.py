"""LLaVA-OneVision takes the general route, but cuts an image into tiles only if it is the only one."""

import torch
from PIL import Image

from common.models.family import ProcessedItem, ProcessingSpec
from common.models.general_processor import GeneralProcessor
from common.wire import Modality


class OnevisionProcessor(GeneralProcessor):
    minds_company = True

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        if not spec.has_company:
            return super().process_image(picture, spec)
        marker, images = self.markers[Modality.IMAGE], [self.as_image(picture, spec), Image.new("RGB", (32, 32))]
        text, pair = self.call(f"{marker}\n{marker}", images=[images], add_special_tokens=False)
        text = text.partition("\n")[0]
        own = {
            "input_ids": pair["input_ids"][:, : text.count(marker)],
            "pixel_values": pair["pixel_values"][:1],
            "image_sizes": pair["image_sizes"][:1],
            "batch_num_images": pair["batch_num_images"],
        }
        return self.item_of(text, own, spec)
