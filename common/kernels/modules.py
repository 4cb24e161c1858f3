"""Puts the native kernels inside a `transformers` module. The untouched module is their twin."""

import ctypes
import sys
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from common.kernels.int8 import Int8
from common.kernels.native import MAX_HEAD_DIM, CLinear, CNorm, Kernels
from common.private_names import require_names

_ATTENTION = "triptych"
_LARGE_TABLE = 1 << 24
_ROUTERS = "gate", "router"  # rounding in them would send tokens to other experts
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
    def __init__(self, linear: nn.Linear, kernels: Kernels, may_quantize: bool) -> None:
        super().__init__()
        self._kernels = kernels
        self._packed = kernels.pack(linear.weight, linear.bias, may_quantize)
        leave_outline(self, linear)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self._packed, x)


class _Int8Twin(nn.Module):
    def __init__(self, linear: nn.Linear, int8: Int8) -> None:
        super().__init__()
        self.forward = partial(int8.linear, weight=int8.rounded_weight(linear.weight), bias=linear.bias)
        leave_outline(self, linear)
        vars(self)["weight"] = linear.weight.new_empty(0)


def quantize_in_torch(model: Any, int8: Int8) -> None:
    """For a node without the native kernels."""
    for name, child in model.named_children():
        if name in _ROUTERS:
            continue
        if is_plain_linear(name, child) and isinstance(child.weight, nn.Parameter) and int8.takes(child.weight):
            setattr(model, name, _Int8Twin(child, int8))
        else:
            quantize_in_torch(child, int8)


def leave_outline(stand_in: nn.Module, linear: nn.Linear) -> None:
    """Models read a layer's sizes, and the dtype of its weight. One that computes with that weight fails."""
    vars(stand_in).update(in_features=linear.in_features, out_features=linear.out_features, weight=torch.empty(0))


class _NativeExperts(nn.Module):
    """A mixture's experts, each on the rows that chose it."""

    def __init__(self, experts: Any, kernels: Kernels) -> None:
        super().__init__()

        def pack(name: str) -> list[CLinear]:
            weights = getattr(experts, name)
            biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
            delattr(experts, name)
            return [kernels.pack(w.T if experts.is_transposed else w, b) for w, b in zip(weights, biases, strict=True)]

        self._kernels, self._gate = kernels, experts._apply_gate
        self._gate_up, self._down = pack("gate_up_proj"), pack("down_proj")

    @staticmethod
    def replaces(module: Any) -> bool:
        is_plain = getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)
        return is_plain and isinstance(getattr(module, "gate_up_proj", None), nn.Parameter)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        out, linear = torch.zeros_like(hidden_states), self._kernels.linear
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            inner = self._gate(linear(self._gate_up[expert], hidden_states[rows]))
            out.index_add_(0, rows, linear(self._down[expert], inner) * top_k_weights[rows, ranks, None])
        return out


def is_plain_linear(name: str, module: nn.Module) -> bool:
    """A subclass may compute something else, and Mamba computes with the weight of its `dt_proj`."""
    return type(module) is nn.Linear and name != "dt_proj"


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
            and next(module.parameters(), None) is not None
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


def accelerate(tower: Any, kernels: Kernels, may_mask: bool = False) -> None:
    """Replace whole encoders, or else linear layers and attention. What remains, and all activations, are float32.

    An encoder that the model `may_mask` is not replaced whole.
    """
    if encoder := _SIGLIP_ENCODERS.get(type(tower).__module__):
        require_names("transformers", sys.modules[type(tower).__module__], encoder)
    _replace_children(tower, kernels, may_mask)
    for module in tower.modules():
        _to_float32(module)
    if hasattr(tower, "config"):
        require_names("transformers", tower.config, "_attn_implementation")
        replace_attention(tower, "sdpa", _ATTENTION)


def replace_attention(model: Any, old: str, new: str) -> None:
    """In each part that has `old`. One with eager attention may do in it what no other knows of."""
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    for config in configs:
        if getattr(config, "_attn_implementation", None) == old:
            config._attn_implementation = {"": new}  # and not in the configs below it


def _to_float32(module: nn.Module) -> None:
    """A table of embeddings stays as it is, since it may be half the model."""
    if isinstance(module, nn.Embedding) and module.weight.numel() > _LARGE_TABLE:
        module.register_forward_hook(lambda _module, _arguments, rows: rows.float())
    else:
        module._apply(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, recurse=False)


def _replace_children(module: Any, kernels: Kernels, may_mask: bool, is_router: bool = False) -> None:
    module.triptych_kernels = kernels
    for name, child in module.named_children():
        routes = is_router or name in _ROUTERS
        if is_plain_linear(name, child) and isinstance(child.weight, nn.Parameter):  # else it is blank
            setattr(module, name, _NativeLinear(child, kernels, may_quantize=not routes))
        elif _NativeExperts.replaces(child):
            setattr(module, name, _NativeExperts(child, kernels))
        elif _NativeEncoder.replaces(child) and not may_mask:
            setattr(module, name, _NativeEncoder(child, kernels))
        else:
            _replace_children(child, kernels, may_mask, routes)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    q, k, v = query, key, value  # some models pass them by name
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_plain = attention_mask is None and not is_causal and options.get("position_bias") is None
    if not (is_plain and q.shape == k.shape == v.shape and q.shape[-1] <= MAX_HEAD_DIM):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    kernels: Kernels = module.triptych_kernels
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return kernels.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
