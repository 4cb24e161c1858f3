"""Linear layers with 8-bit weights and inputs, in plain torch. This is the twin of int8.h, and quantizes for it.

Models have a few inputs that are far larger than the rest, and would leave those no precision. So each 64 inputs are
first mixed by a Hadamard transform, which the weights undo. Then each run of `scale_depth` inputs gets a scale of its
own, in every row of the weights and of the input. No row depends on another, or on any data seen before.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional as F

MIXED = 64
_LARGEST_LEVEL = 127


@dataclass(frozen=True)
class Int8:
    scale_depth: int

    def takes(self, weight: torch.Tensor) -> bool:
        """A narrow layer costs little, and often decides much."""
        return min(weight.shape) >= MIXED

    def quantize_weight(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._quantize(_mixed(weight) / MIXED)

    def rounded_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """For `linear`."""
        return torch.mul(*self.quantize_weight(weight)).flatten(-2)

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rounded = torch.mul(*self._quantize(_mixed(x))).flatten(-2)
        return F.linear(rounded, weight, None if bias is None else bias.float()).to(x.dtype)

    def _quantize(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 levels [..., runs, scale_depth], and scales [..., runs, 1]."""
        runs = F.pad(x, (0, -x.shape[-1] % self.scale_depth)).unflatten(-1, (-1, self.scale_depth))
        scales = runs.abs().amax(-1, keepdim=True).clamp_(min=1e-20) / _LARGEST_LEVEL
        return (runs / scales).round_(), scales


FOR_LANGUAGE, FOR_TOWERS = Int8(64), Int8(256)
"""A tower tolerates longer runs, and its products are quicker with them."""


def _mixed(x: torch.Tensor) -> torch.Tensor:
    blocks = F.pad(x.float(), (0, -x.shape[-1] % MIXED)).unflatten(-1, (-1, MIXED))
    return torch.matmul(blocks, _hadamard()).flatten(-2)


@cache
def _hadamard() -> torch.Tensor:
    return torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(MIXED)] for row in range(MIXED)])
