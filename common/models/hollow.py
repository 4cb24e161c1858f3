"""A model of the real shape with made-up weights, which take almost no memory or time. Dry runs compute with it."""

import zlib
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from common.config.checkpoint import Checkpoint
from common.kernels.modules import is_plain_linear, leave_outline
from common.models.pretrained import fill_matrices, fill_vectors, without_weights

_NO_ATTENTION = "triptych_none"
_MOST_DRAWN = 1 << 22
_LEAST_REPEATS = 8


class _SparseLinear(nn.Module):
    """Each output is one of the inputs."""

    def __init__(self, name: str, linear: nn.Linear) -> None:
        super().__init__()
        leave_outline(self, linear)
        generator = _generator(name)
        self._sources = torch.randint(linear.in_features, (linear.out_features,), generator=generator)
        self._factors = 0.7 * torch.randn(linear.out_features, generator=generator)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.gather(-1, self._sources.expand(*x.shape[:-1], -1)).mul_(self._factors)


class _EvenExperts(nn.Module):
    """They are all alike, so that rounding cannot send a token to another."""

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return hidden_states.roll(1, -1) * top_k_weights.mean(-1, keepdim=True)


class _RepeatedLayers:
    """Of a row of like layers, only the first computes. The others pass its output on, in whatever form it has."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self._output: Any = None
        for layer in layers:
            vars(layer)["forward"] = partial(self._forward, layer.forward)

    def _forward(self, forward: Any, *arguments: Any, **named: Any) -> Any:
        last = self._output[0] if isinstance(self._output, tuple) else self._output
        if last is None or not any(each is last for each in (*arguments[:1], named.get("hidden_states"))):
            self._output = forward(*arguments, **named)
        return self._output


def hollow_model(checkpoint: Checkpoint) -> Any:
    """In float32. Its towers skip their attention and most layers, which are not ours to get wrong."""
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
        is_deep = isinstance(module, nn.ModuleList) and len(module) >= _LEAST_REPEATS
        if is_deep and module not in language and len(set(map(repr, module.children()))) == 1:
            _RepeatedLayers(cast(nn.ModuleList, module))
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
