"""Reads a checkpoint's tensors one at a time, so that a node loads only its own part of the model."""

import copy
import json
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from common.config.checkpoint import Checkpoint
from common.config.settings import LoadFormat
from common.errors import StartupError

_DIGEST_SAMPLES = 8  # of each tensor
_DIGEST_SAMPLE_BYTES = 16 << 10


class Weights:
    def __init__(self, checkpoint: Checkpoint, load_format: LoadFormat) -> None:
        self._name = checkpoint.id.name
        self.are_dummy = load_format is LoadFormat.DUMMY
        self._files: dict[str, Any] = {}
        paths = [] if self.are_dummy else checkpoint.weight_paths
        if not paths and not self.are_dummy:
            raise StartupError(f"{self._name} has no safetensors weights")
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self._has_only_outlines = False
        self.digest = "dummy" if self.are_dummy else _sampled_digest(paths)

    def outlines(self) -> "Weights":
        """The same, but with each matrix on the meta device."""
        outlines = copy.copy(self)
        outlines._has_only_outlines = True
        return outlines

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if self.are_dummy:
            return _random(name, shape)
        if name not in self._files:
            raise StartupError(f"the weights of {self._name} lack {name}")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.itemsize < 2 or not tensor.is_floating_point():
            raise StartupError(f"{name} is quantized, and only vLLM's language model can be")
        if list(tensor.shape) != list(shape):
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        return tensor.to("meta") if self._has_only_outlines and tensor.ndim > 1 else tensor

    def prefix(self, part: str, name: str) -> str:
        """What precedes `name` in that part of the model. It varies with the `transformers` that saved the file."""
        found = [full.removesuffix(name) for full in self._files if f".{full}".endswith(f".{name}")]
        return min((prefix for prefix in found if part in prefix), key=len, default=f"{part}." if part else "")


def _random(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Seeded by name, so that every node makes up the same model."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.02


def _sampled_digest(paths: list[Path]) -> str:
    """Tells one fine-tune from another without reading gigabytes. A small tensor is read whole."""
    digest = blake3()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            data_start, tensors = file.tell(), json.loads(header)
            tensors.pop("__metadata__", None)
            digest.update(header)
            for start, end in sorted(tensor["data_offsets"] for tensor in tensors.values()):
                stride = max(_DIGEST_SAMPLE_BYTES, math.ceil((end - start) / _DIGEST_SAMPLES))
                for offset in range(start, end, stride):
                    digest.update(os.pread(file.fileno(), _DIGEST_SAMPLE_BYTES, data_start + offset))
    return digest.hexdigest(8)
