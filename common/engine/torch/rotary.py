"""Rotary positions, along one axis or along the three of M-RoPE."""

from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from common.engine.torch.span import Span
from common.errors import StartupError

_DEFAULT_SECTIONS = {"qwen2_vl_text": [16, 24, 24], "qwen2_5_vl_text": [16, 24, 24], "qwen3_vl_text": [24, 20, 20]}


class Rotary:
    """There is no table, because a video's positions follow its seconds and not its tokens."""

    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
            self._scale = 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self._frequencies = frequencies.to(device)
        self._axes = _axes(config, head_dim // 2).to(device)

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        """From float32 [rows, 3] to float32 [rows, (cos, sin), head_dim / 2]."""
        along_axes = positions.index_select(1, self._axes)
        angles = (along_axes * self._frequencies).double()  # so that no last bit depends on the row's place
        return torch.stack((angles.cos(), angles.sin()), dim=1).float().mul_(self._scale)


def span_positions(spans: list[Span]) -> torch.Tensor:
    plain: list[int] = []
    given = {}
    for span in spans:
        if span.mrope_positions is not None:
            given[len(plain)] = span.mrope_positions.T
        plain += range(span.start + span.position_delta, span.end + span.position_delta)
    positions = np.array(plain, np.float32)[:, None].repeat(3, 1)
    for row, values in given.items():
        positions[row : row + len(values)] = values
    return torch.from_numpy(positions)


def _axes(config: Any, frequencies: int) -> torch.Tensor:
    """Whether each frequency turns with time (0), height (1) or width (2)."""
    axes = torch.zeros(frequencies, dtype=torch.long)
    if config.model_type not in _DEFAULT_SECTIONS:
        return axes
    sections = config.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS[config.model_type])
    if config.model_type == "qwen3_vl_text":
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes
    if sum(sections) != frequencies:
        raise StartupError(f"the config's mrope_section {sections} does not add up to half the head size")
    return (torch.arange(len(sections)) % 3).repeat_interleave(torch.tensor(sections))
