"""SmolVLM and Idefics3: an image is cut into square tiles and an overview, each encoded alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from transformers import AutoModel, AutoProcessor

from common.engine.compute import Compute
from common.kernels.modules import accelerate, fuse_activation
from common.models.checkpoint import Checkpoint
from common.models.family import Cut, Family
from common.models.weights import Weights
from common.wire import Tensor

_BORDER, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_MAX_EDGE = 4096  # the image processor scales anything longer down to this


def _load_processor(checkpoint: Checkpoint) -> Any:
    return AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)


class Idefics3Processor:
    marker = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = _load_processor(checkpoint)
        self.tokenizer = processor.tokenizer
        self.chat_template: str | None = processor.chat_template
        self._images = processor.image_processor
        self._rows: int = processor.image_seq_len

    def options(self, kwargs: Mapping[str, Any], low_detail: bool) -> dict[str, Any]:
        for name, value in kwargs.items():
            match name, value:
                case "do_image_splitting", bool():
                    pass
                case "size", {"longest_edge": int(edge), **rest} if not rest and 2 <= edge <= _MAX_EDGE:
                    pass
                case _:
                    raise ValueError(
                        f"{name[:40]!r} is not allowed, or not with this value. This model takes do_image_splitting "
                        f'(true or false) and size ({{"longest_edge": 2 to {_MAX_EDGE}}})'
                    )
        return {**kwargs, "do_image_splitting": False} if low_detail else dict(kwargs)

    def cut_image(self, image: Image, options: Mapping[str, Any]) -> Cut:
        # Tiles stay 8-bit, a quarter of the bytes to hash, cache and send. The tower normalises them.
        out = self._images(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **options
        )
        rows, columns = range(1, out["rows"][0][0] + 1), range(1, out["cols"][0][0] + 1)
        grid = "".join("".join(f"{_BORDER}<row_{r}_col_{c}>{self.marker}" for c in columns) + "\n" for r in rows)
        overview = f"{_BORDER}{_OVERVIEW}{self.marker}{_BORDER}"
        tiles = [Tensor("uint8", tile.shape, tile.contiguous().numpy().data) for tile in out["pixel_values"][0]]
        return Cut(f"{grid}\n{overview}" if grid else overview, [(tile, self._rows) for tile in tiles])


class Idefics3Tower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        with torch.device("meta"):
            model = AutoModel.from_config(checkpoint.config)
        self._vision, self._connector = model.vision_model, model.connector
        self._images = _load_processor(checkpoint).image_processor
        self._compute = compute
        weights.fill(self._vision, "model.vision_model.", compute.dtype, compute.device)
        weights.fill(self._connector, "model.connector.", compute.dtype, compute.device)
        if compute.kernels:
            accelerate(self._vision, compute.kernels)
            accelerate(self._connector, compute.kernels)
            if checkpoint.config.vision_config.hidden_act == "gelu_pytorch_tanh":
                for layer in self._vision.encoder.layers:
                    fuse_activation(layer.mlp, linear="fc1", activation="activation_fn")

    def __call__(self, features: list[Tensor]) -> list[torch.Tensor]:
        images = self._images
        edge = images.max_image_size["longest_edge"]
        for feature in features:
            if (feature.dtype, feature.shape) != ("uint8", [3, edge, edge]):
                raise ValueError(f"a tile must be uint8 of shape [3, {edge}, {edge}], not {feature}")
        tiles = np.stack([np.frombuffer(feature.data, np.uint8) for feature in features])
        pixels = images.rescale_and_normalize(
            torch.from_numpy(tiles).view(-1, 3, edge, edge).to(self._compute.device),
            images.do_rescale,
            images.rescale_factor,
            images.do_normalize,
            tuple(images.image_mean),
            tuple(images.image_std),
        )
        hidden = self._vision(pixel_values=pixels.to(self._compute.activation_dtype)).last_hidden_state
        return list(self._connector(hidden))


FAMILY = Family(decoder_prefix="model.text_model.", processor=Idefics3Processor, tower=Idefics3Tower)
