"""What a model's config.json says of how we run it. The launcher reads this without importing torch."""

from dataclasses import dataclass
from typing import Any, Self

DEFAULT_CONTEXT = 1 << 17  # of a model with no positions
GENERAL, VLLM = "general", "vllm"

_ADAPTERS = {  # by `model_type`, the module in `common.models`
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "llava": "llava",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    "qwen2_audio": "qwen2_audio",
    "whisper": "whisper",
}
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
_MEDIA_KEYS = {"vision_config", "audio_config", "thinker_config", "text_config", "vq_config"}

_TUNED_TEXT = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
_TUNED_ROPE = ("default", "mrope", "linear", "dynamic", "llama3", "yarn")  # within the context, none depends on length
_PLAIN_WRAPPERS = {
    # These only put rows into their language model, which is of this type unless the config names another.
    "idefics3": "llama",
    "smolvlm": "llama",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "internvl": "qwen2",
    "mistral3": "mistral",
    "qwen2_audio": "qwen2",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
}
_MISTRAL_WINDOW = 4096  # if the config names none


@dataclass(frozen=True)
class Architecture:
    model_type: str
    name: str
    family: str | None
    """The module in `common.models` that knows its media, if it takes any."""
    is_tuned: bool
    """Whether the torch engine has a decoder of its own for it. Else it runs the `transformers` module."""
    is_quantized: bool

    @classmethod
    def of(cls, config: dict[str, Any], prefers_general: bool) -> Self:
        model_type = str(config.get("model_type"))
        name = f"{', '.join(config.get('architectures') or ['unnamed'])} (model type {model_type})"
        prefers_general = prefers_general and model_type != "whisper"  # which has no such route
        family = None if prefers_general else _adapter(model_type, config)
        if not family and _MEDIA_KEYS & config.keys():
            family = GENERAL
        is_tuned = model_type == "whisper" or (not prefers_general and _is_tuned(model_type, config))
        return cls(model_type, name, family, is_tuned, bool(config.get("quantization_config")))


def _adapter(model_type: str, config: dict[str, Any]) -> str | None:
    tower = (config.get("vision_config") or {}).get("model_type", _LLAVA_TOWERS[0])
    return None if model_type == "llava" and tower not in _LLAVA_TOWERS else _ADAPTERS.get(model_type)


def _is_tuned(model_type: str, config: dict[str, Any]) -> bool:
    text, text_type = config, model_type
    if model_type in _PLAIN_WRAPPERS:
        text = config.get("text_config") or config
        text_type = text.get("model_type", model_type)
        text_type = _PLAIN_WRAPPERS[model_type] if text_type == model_type else text_type
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    window = text.get("sliding_window", _MISTRAL_WINDOW) if text_type == "mistral" else text.get("use_sliding_window")
    return (
        text_type in _TUNED_TEXT
        and text.get("hidden_act", "silu") == "silu"
        and rope.get("rope_type", rope.get("type", "default")) in _TUNED_ROPE
        and (not window or window >= text.get("max_position_embeddings", window + 1))
    )
