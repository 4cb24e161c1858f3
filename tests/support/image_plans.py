"""Compares what a family's processor foretells of an image with what it then does."""

from itertools import product

import msgspec
import torch

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.family import ProcessingSpec, family_of

_SIDES = (20, 95, 97, 193, 600)


def check_plans(model, options):
    checkpoint = fetch_checkpoint(Settings(model=str(model)), weights=False)
    processor = family_of(checkpoint).processor(checkpoint)
    for height, width, low_detail in product(_SIDES, _SIDES, (False, True)):
        spec = ProcessingSpec(msgspec.convert(options, processor.options), low_detail, 10**6, 0)
        item = processor.process_image(torch.zeros(3, height, width, dtype=torch.uint8), spec)
        assert processor.plan_image(height, width, spec).rows == sum(piece.rows for piece in item.pieces)
