"""A tiny InternVL in its makers' own format. vLLM has the model, transformers has not, and its config is code."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from architectures.processors import make_tokenizer
from architectures.recipe import Recipe
from support import tiny

MARK = "has-run"
"""A file that the model's code leaves in its folder."""

_CODE = """
from pathlib import Path

from transformers import PreTrainedConfig, Qwen2Config

Path({mark!r}).touch()


class ChatConfig(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, vision_config=None, llm_config=None, **fields):
        super().__init__(**fields)
        self.vision_config = PreTrainedConfig(**vision_config or {{}})
        self.llm_config = Qwen2Config(**llm_config or {{}})
"""
_STRINGS_ONLY = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_WIDTH, _EDGE, _PATCH = 32, 56, 14
_VISION = {
    **{"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"image_size": _EDGE, "patch_size": _PATCH, "qkv_bias": True, "qk_normalization": False},
    **{"hidden_act": "gelu", "norm_type": "layer_norm", "layer_norm_eps": 1e-6, "initializer_factor": 1.0},
}
_TILING = {
    **{"force_image_size": _EDGE, "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1},
    **{"min_dynamic_patch": 1, "max_dynamic_patch": 6, "dynamic_image_size": True, "use_thumbnail": True},
}


def save_internvl_chat(folder):
    tokenizer = make_tokenizer(Recipe(controls=("<img>", "</img>", "<IMG_CONTEXT>", "<|video_pad|>")), _STRINGS_ONLY)
    tokenizer.chat_template = _STRINGS_ONLY
    tokenizer.save_pretrained(folder)
    sizes = tiny.TEXT | {"hidden_size": 128, "vocab_size": len(tokenizer)}
    text = AutoConfig.for_model("qwen2", architectures=["Qwen2ForCausalLM"], **sizes)
    language = tiny.randomized(AutoModelForCausalLM.from_config(text)).state_dict()
    weights = {f"language_model.{name}": weight for name, weight in language.items()}
    save_file(weights | _tower_weights(text.hidden_size), folder / "model.safetensors", {"format": "pt"})
    (folder / "configuration_chat.py").write_text(_CODE.format(mark=str(folder / MARK)))
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration_chat.ChatConfig"},
        "llm_config": text.to_dict(),
        "vision_config": _VISION,
    }
    (folder / "config.json").write_text(json.dumps(config | _TILING))
    return folder


def _tower_weights(text_width):
    layer, embeddings = "vision_model.encoder.layers.0", "vision_model.embeddings"
    modules = {
        f"{embeddings}.patch_embedding": (_WIDTH, 3, _PATCH, _PATCH),
        f"{layer}.attn.qkv": (3 * _WIDTH, _WIDTH),
        **{f"{layer}.{name}": (_WIDTH, _WIDTH) for name in ("attn.proj", "mlp.fc1", "mlp.fc2")},
        **{f"{layer}.{name}": (_WIDTH,) for name in ("norm1", "norm2")},
        **{"mlp1.0": (4 * _WIDTH,), "mlp1.1": (text_width, 4 * _WIDTH), "mlp1.3": (text_width, text_width)},
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in modules.items()},
        **{f"{name}.bias": shape[:1] for name, shape in modules.items()},
        **{f"{layer}.{name}": (_WIDTH,) for name in ("ls1", "ls2")},
        f"{embeddings}.class_embedding": (1, 1, _WIDTH),
        f"{embeddings}.position_embedding": (1, (_EDGE // _PATCH) ** 2 + 1, _WIDTH),
    }
    generator = torch.Generator().manual_seed(0)
    return {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
