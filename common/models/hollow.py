"""A model of the real shape with made-up weights, which take almost no memory or time. Dry runs compute with it."""

import zlib
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from common.config.checkpoint import Checkpoint
from common.kernels.modules import is_plain_linear, leave_outline
from common.models.pretrained import fill_matrices, fill_vectors, without_weights

_NO_ATTENTION = "triptych_none"
_MOST_DRAWN = 1 << 22


class _SparseLinear(nn.Module):
    """Each output is one of the inputs."""

    def __init__(self, name: str, linear: nn.Linear) -> None:
        super().__init__()
        leave_outline(self, linear)
        generator = _generator(name)
        self._sources = torch.randint(linear.in_features, (linear.out_features,), generator=generator)
        self._factors = 0.7 * torch.randn(linear.out_features, generator=generator)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(-1, self._sources) * self._factors


class _EvenExperts(nn.Module):
    """They are all alike, so that rounding cannot send a token to another."""

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return hidden_states.roll(1, -1) * top_k_weights.mean(-1, keepdim=True)


def hollow_model(checkpoint: Checkpoint) -> Any:
    """In float32. Its towers skip their attention, which is not ours to get wrong."""
    model = without_weights(checkpoint)
    fill_vectors(model)
    for path, module in list(model.named_modules()):
        for name, child in module.named_children():
            if is_plain_linear(name, child):
                setattr(module, name, _SparseLinear(f"{path}.{name}", child))
            elif hasattr(child, "has_gate"):
                setattr(module, name, _EvenExperts())
    fill_matrices(model.float(), _made_up)
    language = set(model.get_decoder().modules())
    for module in model.modules():
        config = getattr(module, "config", None)
        is_tower = module not in language and config not in (None, model.config, model.config.get_text_config())
        if is_tower and getattr(config, "_attn_implementation", None) == "sdpa":
            module.config._attn_implementation = {"": _NO_ATTENTION}
    return model


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _made_up(name: str, meta: torch.Tensor) -> torch.Tensor:
    """In a large one, each row is the one before it, shifted by one."""
    scale = 1 if "embed" in name and meta.ndim == 2 else max(1, meta[0].numel()) ** -0.5
    if meta.numel() <= _MOST_DRAWN:
        return torch.randn(meta.shape, generator=_generator(name)) * scale
    noise = torch.randn(sum(meta.shape), generator=_generator(name)) * scale
    return noise.as_strided(meta.shape, [1] * meta.ndim)


def _no_attention(module: Any, query: torch.Tensor, key: Any, value: torch.Tensor, *_: Any, **__: Any) -> Any:
    return query[..., : value.shape[3]].transpose(1, 2).contiguous(), None


AttentionInterface.register(_NO_ATTENTION, _no_attention)
AttentionMaskInterface.register(_NO_ATTENTION, lambda **_: None)
