"""Finds a model's footprint from its config. Weights are counted on the meta device, so none is downloaded."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from transformers import WhisperForConditionalGeneration

from common.config.architecture import DEFAULT_CONTEXT, GENERAL, VLLM
from common.config.checkpoint import Checkpoint
from common.config.settings import ENCODE_BATCH_ROWS, EngineName
from common.errors import summary
from common.models.pretrained import quietly, without_weights
from common.models.whisper_shape import WhisperShape
from triptych.footprint import Footprint, TowerFootprint

log = logging.getLogger(__name__)

_USUAL_PATCHES = 1024  # of a tile, if the config does not say
_ITEM_PATCHES = 16_384  # of all the tiles of a picture
_LEAN_FAMILIES = "qwen2_5_vl", "qwen3_vl"  # whose towers run as `LeanVision`
_SCALE_BITS = 0.25  # for each quantized weight


def measure_footprint(checkpoint: Checkpoint, dtype: torch.dtype, engine: EngineName) -> Footprint | None:
    """None if `transformers` cannot build the model, which vLLM may run all the same."""
    try:
        with quietly():
            return _measure(checkpoint, _on_meta(checkpoint), dtype.itemsize, engine is EngineName.VLLM)
    except Exception as error:  # each model's code raises its own
        log.debug("cannot measure %s: %s", checkpoint.id.name, summary(error))
        return None


def _on_meta(checkpoint: Checkpoint) -> Any:
    if not checkpoint.transcribes:
        return without_weights(checkpoint)
    with torch.device("meta"):
        return WhisperForConditionalGeneration(checkpoint.config)


def _measure(checkpoint: Checkpoint, model: Any, itemsize: int, is_vllm: bool) -> Footprint:
    architecture, text = checkpoint.architecture, checkpoint.config.get_text_config()
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    embeddings = {*model.get_input_embeddings().parameters(), *(head.parameters() if head else ())}
    language = {*decoder.parameters(), *embeddings}  # a tied head is the same parameter
    if checkpoint.transcribes:
        shape = WhisperShape(checkpoint)
        layers, heads, kv_heads, head_dim = shape.layers, shape.kv_heads, shape.kv_heads, shape.head_dim
        inner, context = shape.inner, shape.context
    else:
        layers, heads = _growing_layers(text, is_vllm), _first(text, "num_attention_heads") or 1
        kv_heads = _first(text, "num_key_value_heads") or heads
        head_dim = _first(text, "qk_head_dim", "head_dim") or text.hidden_size // heads
        inner, context = _inner_width(text), _first(text, "max_position_embeddings") or DEFAULT_CONTEXT
    kv_width = 2 * kv_heads * head_dim
    if is_vllm and (latent := _first(text, "kv_lora_rank")):  # it keeps this compressed, and whole on each rank
        kv_width, kv_heads = latent + _first(text, "qk_rope_head_dim"), 1
    weight_bytes = _quantized_bits(checkpoint) / 8 if architecture.is_quantized else itemsize
    # A gated MLP holds four of its widths at once, beside the attention's tensors, the residual and deepstack's levels.
    activations = 4 * inner + 2 * (heads + kv_heads) * head_dim + 2 * text.hidden_size + checkpoint.embedding_width
    has_halves = decoder not in (model, model.base_model)  # else an encoder holds all of it too
    towers = _count({*model.parameters()} - language if has_halves else language)
    return Footprint(
        weights=int(_count(language - embeddings) * weight_bytes) + _count(embeddings) * itemsize,
        kv_per_token=max(1, layers * kv_width * itemsize),
        kv_heads=kv_heads,
        context=context,
        activations_per_token=activations * itemsize,
        vocabulary=text.vocab_size,
        tower=_tower(checkpoint, towers, itemsize) if checkpoint.has_tower else None,
        knows_weights=not architecture.is_quantized,
        knows_rest=architecture.is_tuned and architecture.family not in (GENERAL, VLLM),
    )


def _tower(checkpoint: Checkpoint, parameters: int, itemsize: int) -> TowerFootprint:
    config, sizes = checkpoint.config, (parameters * itemsize, checkpoint.embedding_width * itemsize)
    tower = getattr(config, "vision_config", None) or getattr(config, "audio_config", None) or config
    width = _first(tower, "embed_dim", "d_model", "hidden_size")
    inner = _first(tower, "intermediate_size", "encoder_ffn_dim") or 4 * width
    mlp = (3 if getattr(tower, "hidden_act", None) == "silu" else 2) * inner  # those with SiLU are gated
    if (merge := _first(tower, "spatial_merge_size")) and (patch := _first(tower, "patch_size")):
        if checkpoint.architecture.family in _LEAN_FAMILIES:
            layer_bytes = 9 * width * itemsize
        else:  # the others rotate queries and keys in float32
            layer_bytes = max(5 * width * itemsize + 7 * width * 4, (mlp + 3 * width) * itemsize)
        # The pixels and the rows of each level stay to the end.
        row_bytes = merge**2 * (layer_bytes + 6 * patch**2 * itemsize) + checkpoint.embedding_width * itemsize
        rows = _largest_picture_rows(checkpoint, patch * merge)
        return TowerFootprint(*sizes, activations_per_row=row_bytes, largest_piece_rows=rows)
    edge = _first(tower, "image_size") // (_first(tower, "patch_size") or 1)
    patches = _first(tower, "max_source_positions") or edge**2 or _USUAL_PATCHES
    patch_bytes = (mlp + 8 * width) * itemsize
    if checkpoint.architecture.family in (GENERAL, VLLM):
        return TowerFootprint(*sizes, activations_per_step=max(patches, _ITEM_PATCHES) * patch_bytes)
    return TowerFootprint(*sizes, activations_per_piece=patches * patch_bytes)


def _largest_picture_rows(checkpoint: Checkpoint, cell: int) -> int:
    path = checkpoint.folder / "preprocessor_config.json"
    images = json.loads(path.read_bytes()) if path.exists() else {}
    pixels = images.get("max_pixels") or images.get("size", {}).get("longest_edge") or 0
    return int(pixels // cell**2 or ENCODE_BATCH_ROWS)


def _growing_layers(text: Any, is_vllm: bool) -> int:
    """Those that keep something for each token. The torch engine keeps it beyond a window too."""
    kinds = getattr(text, "layer_types", None)
    if not kinds:
        return _first(text, "num_hidden_layers") if _first(text, "num_attention_heads") else 0
    windowed = () if is_vllm else ("sliding_attention", "chunked_attention", "hybrid_sliding")
    return sum(kind in ("full_attention", "attention", "hybrid", *windowed) for kind in kinds)


def _inner_width(text: Any) -> int:
    dense = _first(text, "intermediate_size", "ffn_dim") or 4 * text.hidden_size
    return (_first(text, "moe_intermediate_size") or dense) * (_first(text, "num_experts_per_tok") or 1)


def _quantized_bits(checkpoint: Checkpoint) -> float:
    """Each method names them otherwise. The fewest count, so that a model is not taken for larger than it is."""
    method = str(checkpoint.config.quantization_config)
    named = map(int, re.findall(r"'(?:w_bit|bits|num_bits)': (\d+)", method))
    is_byte = re.search(r"'quant_method': '\w*fp8'|'load_in_8bit': True", method)
    return min(named, default=8 if is_byte else 4) + _SCALE_BITS


def _first(config: Any, *names: str) -> int:
    """The first of these that the config has as a number, or 0."""
    for name in names:
        with suppress(Exception):  # it is missing, or differs between layers
            if isinstance(value := getattr(config, name), int) and value:
                return value
    return 0


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() for each in parameters)
