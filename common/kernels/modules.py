"""Puts the native kernels inside a `transformers` tower. The untouched tower is their twin."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from common.kernels.native import Kernels

_ATTENTION = "triptych"


class _NativeLinear(nn.Module):
    def __init__(self, linear: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self.gelu_tanh = False
        self._kernels = kernels
        self._packed = kernels.pack(linear.weight, linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._packed, x, self.gelu_tanh)


def accelerate(tower: Any, kernels: Kernels) -> None:
    """Replace linear layers and attention. What remains, and all activations, become float32."""
    for module in list(tower.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, _NativeLinear(child, kernels))
                module.triptych_kernels = kernels
    tower.float()
    if hasattr(tower, "config"):
        tower.config._attn_implementation = _ATTENTION


def fuse_activation(mlp: Any, *, linear: str, activation: str) -> None:
    """Have an accelerated linear layer apply the tanh GELU that follows it."""
    getattr(mlp, linear).gelu_tanh = True
    setattr(mlp, activation, nn.Identity())


def _attention(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float,
    **_: object,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or getattr(module, "is_causal", False):
        raise NotImplementedError("the native tower attention has no mask")
    kernels: Kernels = module.triptych_kernels
    return kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scaling), None


AttentionInterface.register(_ATTENTION, _attention)
