"""Loads parts of a `transformers` model, so that an encode node never holds the language model."""

from typing import Any

import torch
from transformers import AutoModel

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.kernels.modules import accelerate
from common.models.weights import Weights


def load_parts(checkpoint: Checkpoint, weights: Weights, compute: Compute, *parts: str) -> Any:
    """The base model, of which only the submodules with these names have weights and can run."""
    with torch.device("meta"):
        model = AutoModel.from_config(checkpoint.config)
    for part in parts:
        module = getattr(model, part)
        _compute_buffers(module)
        shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        prefix = weights.prefix(part, next(iter(shapes)))
        state = {n: weights.get(prefix + n, s).to(compute.device, compute.dtype, copy=True) for n, s in shapes.items()}
        module.load_state_dict(state, assign=True)
        del state  # or the kernels' copy of each weight would not replace it
        module.to(compute.device).requires_grad_(False).eval()
        if compute.kernels:
            accelerate(module, compute.kernels)
    return model


def _compute_buffers(module: Any) -> None:
    """Position ids and rotary frequencies are in no checkpoint."""
    for child in module.modules():
        if names := child._non_persistent_buffers_set:
            for name in names:
                child._buffers[name] = torch.empty_like(child._buffers[name], device="cpu")
            module._init_weights(child)
