"""Finds what is wrong with a LoRA adapter's weights, where vLLM would take them without a word."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from common.config.peft_adapter import ADAPTER_WEIGHTS

MERGE_ADVICE = "As a model's source, it would be merged into its base, which works for every layer"


def fault_of(folder: Path, base: Path, vocabulary: int) -> str | None:
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    firsts = {name.replace("_A", "_B") for name in tensors if "lora_A" in name or "lora_embedding_A" in name}
    if not firsts or firsts - tensors.keys():
        return "it lacks some of its matrices"
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():  # their KV would stay in blocks that other requests then use
            return f"its {name} is not finite"
        if name.endswith("lm_head.lora_B.weight") and len(tensor) != vocabulary:
            return f"it is for another model: its {name} has another shape"
        is_table = name.endswith(("lm_head.base_layer.weight", "embed_tokens.base_layer.weight"))
        if is_table and not any(torch.equal(table.to(tensor.dtype), tensor) for table in _tables(base)):
            return f"its {name} is not that of the base. {MERGE_ADVICE}"
    return None


def _tables(base: Path) -> Iterator[torch.Tensor]:
    """PEFT saves these with an adapter that acts on them, in case they were trained too."""
    for path in base.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            yield from (file.get_tensor(n) for n in names if n.endswith(("lm_head.weight", "embed_tokens.weight")))
