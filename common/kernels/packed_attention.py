"""One attention call for each layer of a tower that packs windows or pictures into one sequence, on a GPU.

Without it, `transformers` makes a call for each window, and waits for the device in each layer to learn their lengths.
torch's own `varlen_attn` has no float32 and nothing for GPUs before Ampere, and on Hopper it plans anew for each size.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from common.private_names import require_names

# `transformers` gives the bounds of the sequences only to an implementation with "flash" in its name.
_FLASH, _EFFICIENT = "triptych_flash", "triptych_flash_or_efficient"
_HEAD_ALIGNMENT, _MAX_FLASH_HEAD_DIM = 8, 256


def pack_attention(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Changes the configs of the model's towers, which must be its own."""
    if device.type != "cuda":
        return
    is_ampere_or_later = torch.cuda.get_device_capability(device)[0] >= 8
    if is_ampere_or_later or dtype is not torch.bfloat16:  # for which no fused kernel runs on older GPUs
        use_packed_attention(model, has_flash=is_ampere_or_later and dtype is not torch.float32)


def use_packed_attention(model: Any, has_flash: bool) -> None:
    require_names("torch", torch.ops.aten, "_flash_attention_forward", "_efficient_attention_forward")
    for module in model.modules():
        if _is_packed(module) and module.config._attn_implementation == "sdpa":
            module.config._attn_implementation = {"": _FLASH if has_flash else _EFFICIENT}


def _is_packed(module: Any) -> bool:
    """A model's own code may read the implementation's name in other ways."""
    is_attention = type(module).__module__.startswith("transformers.") and type(module).__name__.endswith("Attention")
    return is_attention and {"cu_seqlens", "max_seqlen"} <= inspect.signature(module.forward).parameters.keys()


def _attention(
    has_flash: bool,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, rows, head_dim], and gives [1, rows, heads, head_dim]."""
    if (bounds := options.get("cu_seq_lens_q")) is None:  # another layer with the same config
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is not None:
        raise NotImplementedError("packed attention has no mask")
    bounds, longest, head_dim = bounds.to(query.device, torch.int32), int(options["max_length_q"]), query.shape[-1]
    scale = options.get("scaling") or head_dim**-0.5
    q, k, v = (_kernel_layout(each, query.shape[1]) for each in (query, key, value))
    if has_flash and head_dim <= _MAX_FLASH_HEAD_DIM:
        flash = torch.ops.aten._flash_attention_forward
        out = flash(q[0], k[0], v[0], bounds, bounds, longest, longest, 0.0, False, False, scale=scale)[0][None]
    else:
        efficient = torch.ops.aten._efficient_attention_forward
        out = efficient(q, k, v, None, bounds, bounds, longest, longest, 0.0, 0, scale=scale)[0]
    return out[..., :head_dim].contiguous(), None


def _kernel_layout(states: torch.Tensor, heads: int) -> torch.Tensor:
    states = states.transpose(1, 2)
    if states.shape[2] != heads:
        states = states.repeat_interleave(heads // states.shape[2], dim=2)
    if lacking := -states.shape[-1] % _HEAD_ALIGNMENT:
        states = pad(states, (0, lacking))
    return states if states.stride(-1) == 1 else states.contiguous()


for _name in (_FLASH, _EFFICIENT):
    AttentionInterface.register(_name, partial(_attention, _name == _FLASH))
    AttentionMaskInterface.register(_name, sdpa_mask)
