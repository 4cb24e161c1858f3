"""Runs a Qwen tower in about half the memory. On a GPU, what a large picture may take is kept from the KV pool."""

import sys
from typing import Any

import torch
from torch import nn
from transformers.vision_utils import get_vision_interpolation_indices_and_weights

from common.private_names import require_names

_MLP_PARTS, _LEAST_PART_ROWS = 4, 2048


class LeanVision:
    """Is called as the tower is, and gives its results within rounding. It changes the tower's MLPs."""

    def __init__(self, visual: Any) -> None:
        self._visual = visual
        self._modeling: Any = sys.modules[type(visual).__module__]
        require_names("transformers", self._modeling, "apply_rotary_pos_emb_vision")
        if hasattr(visual, "pos_embed"):
            names = "num_grid_per_side", "interpolation_mode", "interpolation_align_corners"
            require_names("transformers", visual, *names)
        for block in visual.blocks:
            block.mlp = _InParts(block.mlp)

    def __call__(self, hidden_states: torch.Tensor, grid_thw: torch.Tensor, **options: Any) -> Any:
        options |= self._interpolation(grid_thw, hidden_states.dtype)
        original, self._modeling.apply_rotary_pos_emb_vision = self._modeling.apply_rotary_pos_emb_vision, _rotate
        try:
            return self._visual(hidden_states, grid_thw=grid_thw, **options)
        finally:
            self._modeling.apply_rotary_pos_emb_vision = original

    def _interpolation(self, grids: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """With the tower's own float32 weights, each patch would hold four position embeddings in float32."""
        visual = self._visual
        if not hasattr(visual, "pos_embed"):
            return {}
        indices, weights = get_vision_interpolation_indices_and_weights(
            grids,
            num_grid_per_side=visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.config.spatial_merge_size,
        )
        return {"interp_indices": indices, "interp_weights": weights.to(dtype)}


class _InParts(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: torch.Tensor) -> Any:
        parts = min(_MLP_PARTS, len(x) // _LEAST_PART_ROWS)
        return torch.cat([self.mlp(part) for part in x.chunk(parts)]) if parts > 1 else self.mlp(x)


def _rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """In place, on [patches, heads, head_dim]. `cos` and `sin` are float32, and so are the products."""
    for x in (q, k):
        x.copy_(_rotated(x, cos[:, None], sin[:, None]))
    return q, k


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    out, half = x * cos, x.shape[-1] // 2
    out[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    out[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return out
