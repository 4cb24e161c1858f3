"""The towers of a model with no adapter. Its `forward` runs as far as its language model, where we take the rows."""

import inspect
from typing import Any, Self

import torch
from torch.nn.functional import pad

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.errors import UnsupportedModelError
from common.identity import Features
from common.models.features import read_named
from common.models.pretrained import Half, load_half
from common.models.weights import Weights


def placeholder_types(config: Any) -> dict[int, int]:
    """The tokens that rows replace, each with its modality as `transformers` numbers them."""
    named = ((getattr(config, f"{kind}_token_id", None), n) for n, kind in ((3, "audio"), (2, "video"), (1, "image")))
    borders = dict.fromkeys(getattr(config, "visual_indicator_token_ids", None) or (), 1)  # Ovis gives them rows too
    return borders | {token: number for token, number in named if isinstance(token, int)}


class _Reached(BaseException):
    """Ends a `forward` at the language model, with the arguments for that."""


def language_inputs(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """What the model would give its language model."""

    def stop(decoder: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        raise _Reached(dict(zip(inspect.signature(decoder.forward).parameters, arguments, strict=False)) | named)

    try:
        with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            model(**inputs, use_cache=False)
    except _Reached as reached:
        return dict(reached.args[0])
    raise UnsupportedModelError("its language model is not a module of its own")


class GeneralTower:
    def __init__(self, model: Any, width: int, compute: Compute) -> None:
        self._model, self._width, self._compute = model, width, compute
        self._placeholders = torch.tensor(list(placeholder_types(model.config)), device=compute.device)

    @classmethod
    def load(cls, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> Self:
        return cls(load_half(checkpoint, weights, compute, Half.TOWERS), checkpoint.embedding_width, compute)

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        return list(map(self._encode, features))

    def _encode(self, features: Features) -> torch.Tensor:
        tensors = read_named(features)
        if "input_ids" not in tensors:
            raise ValueError("the piece was cut by an adapter; give routers and nodes the same --family")
        inputs = {name: self._placed(tensor) for name, tensor in tensors.items()}
        given = language_inputs(self._model, inputs)
        if given.get("inputs_embeds") is None:
            raise UnsupportedModelError("its language model takes media by cross-attention, and not as rows")
        rows = given["inputs_embeds"][torch.isin(inputs["input_ids"], self._placeholders)]
        if deepstack := given.get("deepstack_visual_embeds"):
            return torch.cat([rows, *deepstack], dim=1)
        return pad(rows, (0, max(0, self._width - rows.shape[1])))  # a sound adds nothing at the deeper levels

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = upload(tensor, self._compute.device)
        is_signal = tensor.is_floating_point() and tensor.ndim > 1  # and not, say, a video's seconds
        return tensor.to(self._compute.activation_dtype) if is_signal else tensor
