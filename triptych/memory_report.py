"""Puts a memory plan into words: a table, or what would fit instead."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from common.config.settings import EngineName
from common.device.sizing import GIB
from common.errors import StartupError
from triptych.flag_names import flag
from triptych.footprint import Footprint
from triptych.memory_plan import Gpu, Memory, MemoryPlan, budget_bytes, plan_memory
from triptych.settings import UpSettings

_CARDS_GB = 4, 6, 8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 180
_FREE_PER_GB = 0.9 * GIB  # a card of 24 GB with ECC has 22 GiB
_SIZES = "kv_cache_size", "embedding_cache_size", "gpu_memory_share", "max_batch", "chunk_tokens", "encode_batch"


def describe_plan(plan: MemoryPlan, model: Footprint | None) -> str:
    gpus = sorted({gpu for node in plan.nodes for gpu in node.gpus}, key=lambda gpu: gpu.index)
    lines = [f"GPU {g.index}: {g.name}, {g.free_bytes / GIB:.1f} of {g.total_bytes / GIB:.1f} GiB free" for g in gpus]
    columns = "".join(f"{name:>12}" for name in Memory._fields) if model else ""
    lines.append(f"{'GiB' if model else '':<11}{'GPU':<5}{columns}")
    numbers = Counter[str]()
    for node in plan.nodes:
        numbers[node.role] += 1
        name, where = f"{node.role}-{numbers[node.role]}", ",".join(str(gpu.index) for gpu in node.gpus)
        sizes = "".join(f"{size / GIB:12.2f}" for size in node.memory) if model else ""
        tokens = f"  {node.kv_tokens:,} tokens" if node.kv_tokens else ""
        lines.append(f"{name:<11}{where:<5}{sizes}{tokens}")
    flags = dict.fromkeys(
        f"{flag(name)} {value}"
        for node in plan.nodes
        for name, value in node.flags.items()
        if name != "gpu_memory_share"
    )
    if model is None:
        lines.append("The model's size is not known yet, so language nodes get equal parts of their GPUs.")
    elif plan.fits:
        lines.append(f"Context: about {plan.context:,} of the model's {model.context:,} tokens, with {' '.join(flags)}")
    else:
        lines.append("By this estimate the model does not fit. Its sizes are uncertain, so the nodes will try.")
    return "\n".join(lines)


def check_plan(plan: MemoryPlan, model: Footprint | None, gpus: list[Gpu], settings: UpSettings, encoders: int) -> None:
    """Refuses only what certainly cannot fit. vLLM's options may quantize or offload the weights."""
    if (
        plan.fits
        or model is None
        or not model.knows_weights
        or settings.engine_args.strip() not in ("", "--enforce-eager")
    ):
        return
    weights = Counter[Gpu]()
    for node in plan.nodes:
        weights.update(dict.fromkeys(node.gpus, node.memory.weights))
    if model.knows_rest or any(size > budget_bytes(gpu, settings) for gpu, size in weights.items()):
        size = (model.weights + (model.tower.weights if model.tower else 0)) / GIB
        free = ", ".join(f"{gpu.free_bytes / GIB:.1f} GiB on GPU {gpu.index}" for gpu in gpus)
        ways = "".join(f"\n- {way}" for way in _ways_to_fit(model, gpus, settings, encoders))
        raise StartupError(f"{settings.model} does not fit. Its weights take {size:.1f} GiB; free: {free}. Try:{ways}")


def _ways_to_fit(model: Footprint, gpus: list[Gpu], settings: UpSettings, encoders: int) -> Iterator[str]:
    def fits(on: list[Gpu], without: tuple[str, ...] = (), **changes: Any) -> bool:
        named = {name: getattr(settings, name) for name in settings.model_fields_set - {*without}} | changes
        return plan_memory(model, on, UpSettings.model_construct(**named), encoders).fits

    def copies(gpu: Gpu, count: int) -> list[Gpu]:
        return [replace(gpu, index=index) for index in range(count)]

    layout, ranks = ("prefill", "decode", "workers"), settings.tensor_parallel_size
    if fits(gpus, layout, workers=1):
        yield "--workers 1 in place of the nodes that you named, which holds the weights once"
    if fits(gpus, _SIZES):
        yield f"less than, or no, {', '.join(flag(name) for name in _SIZES if name in settings.model_fields_set)}"
    if fits([replace(gpu, free_bytes=gpu.total_bytes * 98 // 100) for gpu in gpus]):
        yield "stopping the other programs that use the GPU"
    for size_gb in _CARDS_GB:
        card = Gpu(0, "", int(size_gb * _FREE_PER_GB), int(size_gb * _FREE_PER_GB))
        if fits(copies(card, ranks)):
            yield f"a GPU of {size_gb} GB" if ranks == 1 else f"{ranks} GPUs of {size_gb} GB"
            break
    best = max(gpus, key=lambda gpu: gpu.free_bytes)
    for more in (count for count in (2, 4, 8) if count > ranks):
        if fits(copies(best, more), engine=EngineName.VLLM, tensor_parallel_size=more):
            yield f"{more} GPUs like GPU {best.index}, with --engine vllm --tensor-parallel-size {more}"
            break
    yield "a quantized version of the model, with --engine vllm"
    yield "--device cpu, which is much slower"
