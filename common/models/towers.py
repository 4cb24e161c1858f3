"""Loads parts of a `transformers` model, so that an encode node never holds the language model."""

import copy
from typing import Any

import torch
from transformers import AutoModel

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.kernels.modules import accelerate, quantize_in_torch
from common.kernels.packed_attention import pack_attention
from common.models.weights import Weights
from common.private_names import require_names


def load_parts(checkpoint: Checkpoint, weights: Weights, compute: Compute, *parts: str) -> Any:
    """The base model, of which only the submodules with these names have weights and can run."""
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(checkpoint.config))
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
        elif compute.int8:
            quantize_in_torch(module, compute.int8)
        pack_attention(module, compute.device, compute.dtype)
    return model


def _compute_buffers(module: Any) -> None:
    """Position ids and rotary frequencies are in no checkpoint."""
    for child in module.modules():
        buffers = dict(child.named_buffers(recurse=False, remove_duplicate=False))
        if buffers and (unsaved := buffers.keys() - child.state_dict().keys()):
            for name in unsaved:
                setattr(child, name, torch.empty_like(buffers[name], device="cpu"))
            require_names("transformers", module, "_init_weights")
            module._init_weights(child)
