"""Loads a LoRA adapter in one of vLLM's ranks."""

from pathlib import Path
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase

from common.engine.vllm.adapter_files import MERGE_ADVICE, fault_of
from common.errors import summary


def add_adapter(runner: Any, id_: int, folder: str) -> str | None:
    """Why it cannot be served. vLLM itself would pass over weights for which it has no place, and pad small ones."""
    manager = runner.lora_manager._adapter_manager
    try:
        if fault := fault_of(Path(folder), Path(runner.model_config.model), runner.model_config.get_vocab_size()):
            return fault
        runner.add_lora(LoRARequest(str(id_), id_, folder))
    except Exception as error:  # whatever the files make its readers raise
        cause = summary(error).replace(folder, "the adapter").replace("max_lora_rank", "--max-lora-rank").rstrip(".")
        return f"vLLM cannot load it: {cause}. {MERGE_ADVICE}"
    for name, weights in manager.get_adapter(id_).loras.items():
        layer = manager.modules.get(name) or manager.modules.get(name.removesuffix(".base_layer"))
        if layer is None and any(matrix.any() for matrix in _parts(weights.lora_b) if matrix is not None):
            return f"it is for another model, or its {name} is no layer of the language model. {MERGE_ADVICE}"
        base = getattr(layer, "base_layer", None)
        if isinstance(base, LinearBase) and not _fits(base, weights):
            return f"it is for another model: its {name} has another shape"
    return None


def _fits(layer: Any, weights: Any) -> bool:
    if any(matrix.shape[-1] != layer.input_size for matrix in _parts(weights.lora_a) if matrix is not None):
        return False
    first, *rest = getattr(layer, "output_sizes", None) or [layer.output_size]
    replicas = getattr(layer, "num_kv_head_replicas", 1)  # with more ranks than KV heads, the sizes count each copy
    widths, parts = [first, *(width // replicas for width in rest)], _parts(weights.lora_b)
    if len(parts) == len(widths):
        return all(part is None or len(part) == width for part, width in zip(parts, widths, strict=True))
    sizes = [len(part) for part in parts if part is not None]
    return len(sizes) < len(parts) or sum(sizes) == sum(widths)


def _parts(weights: torch.Tensor | list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """A fused layer has a matrix for each of its parts that is adapted."""
    return weights if isinstance(weights, list) else [weights]
