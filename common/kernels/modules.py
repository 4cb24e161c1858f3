"""Puts the native kernels inside a `transformers` tower. The untouched tower is their twin."""

import ctypes
import sys
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutput

from common.kernels.native import MAX_HEAD_DIM, CLinear, CNorm, Kernels
from common.private_names import require_names

_ATTENTION = "triptych"
_SIGLIP_ENCODERS = {
    "transformers.models.idefics3.modeling_idefics3": "Idefics3Encoder",
    "transformers.models.smolvlm.modeling_smolvlm": "SmolVLMEncoder",
}


class _CEncoderLayer(ctypes.Structure):
    _fields_ = (
        *((name, CLinear) for name in ("qkv", "out", "up", "down")),
        *((name, CNorm) for name in ("attention_norm", "mlp_norm")),
    )


class _NativeLinear(nn.Module):
    def __init__(self, linear: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._packed = kernels.pack(linear.weight, linear.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._packed, x)


class _NativeEncoder(nn.Module):
    """All layers in one call, with their norms, activations and residual sums inside the products."""

    def __init__(self, encoder: Any, kernels: Kernels) -> None:
        super().__init__()

        def pack(*parts: nn.Linear) -> CLinear:
            return kernels.pack(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))

        layers = [
            _CEncoderLayer(
                pack(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                *map(pack, (layer.self_attn.out_proj, layer.mlp.fc1, layer.mlp.fc2)),
                *(kernels.norm(norm.weight, norm.bias, norm.eps) for norm in (layer.layer_norm1, layer.layer_norm2)),
            )
            for layer in encoder.layers
        ]
        self._kernels, self._heads = kernels, encoder.config.num_attention_heads
        self._layers = (_CEncoderLayer * len(layers))(*layers)

    @staticmethod
    def replaces(module: Any) -> bool:
        return (
            type(module).__name__ in _SIGLIP_ENCODERS.values()
            and module.config.hidden_act == "gelu_pytorch_tanh"
            and module.config.hidden_size <= MAX_HEAD_DIM * module.config.num_attention_heads
        )

    def forward(self, inputs_embeds: torch.Tensor, attention_mask: object = None) -> BaseModelOutput:
        if attention_mask is not None:
            raise NotImplementedError("the native encoder has no mask")
        out: Any = inputs_embeds.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for x in out:
            self._kernels.library.run_encoder(
                self._layers, len(self._layers), self._heads, x.data_ptr(), len(x), torch.get_num_threads()
            )
        return BaseModelOutput(last_hidden_state=out)


def accelerate(tower: Any, kernels: Kernels) -> None:
    """Replace whole encoders, or else linear layers and attention. What remains, and all activations, are float32."""
    if encoder := _SIGLIP_ENCODERS.get(type(tower).__module__):
        require_names("transformers", sys.modules[type(tower).__module__], encoder)
    _replace_children(tower, kernels)
    tower.float()
    if hasattr(tower, "config"):
        require_names("transformers", tower.config, "_attn_implementation")
        tower.config._attn_implementation = _ATTENTION


def _replace_children(module: Any, kernels: Kernels) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, _NativeLinear(child, kernels))
            module.triptych_kernels = kernels
        elif _NativeEncoder.replaces(child):
            setattr(module, name, _NativeEncoder(child, kernels))
        else:
            _replace_children(child, kernels)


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
