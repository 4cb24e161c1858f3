"""The shapes of published models, from their config.json, and what published cards report to torch."""

import json

import torch
import transformers as hf

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import EngineName, Settings
from triptych.measure import measure_footprint
from triptych.memory_plan import Gpu

GIB = 1 << 30
_CARDS_GIB = {"4 GB": 3.63, "T4": 14.56, "L4": 22.03, "RTX 4090": 23.52, "A100": 39.39, "L40S": 44.39, "H100": 79.18}


def card(name, index=0, used_gib=0):
    """The context of the process that asks takes 0.1 GiB on the smallest, and 0.55 on an H100."""
    total = _CARDS_GIB[name]
    return Gpu(index, name, int(total * GIB), int((total - 0.08 - total * 0.006 - used_gib) * GIB))


def qwen3_vl(size):
    text = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    text |= {"vocab_size": 151_936, "max_position_embeddings": 262_144}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    vision = {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_heads": 16}
    if size == "4B":
        text |= {"hidden_size": 2560, "intermediate_size": 9728}
        vision |= {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
    else:
        text |= {"hidden_size": 4096, "intermediate_size": 12_288}
        vision |= {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]}
    vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 2304}
    return hf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=size == "4B")


def smolvlm2_256m():
    text = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    text |= {"vocab_size": 49_280, "max_position_embeddings": 8192, "pad_token_id": 2}
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    return hf.SmolVLMConfig(
        text_config=text, vision_config=vision, scale_factor=4, pad_token_id=2, tie_word_embeddings=False
    )


def checkpoint_of(config, folder, **settings):
    config.save_pretrained(folder)
    if config.model_type == "qwen3_vl":
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 16_777_216}}))
    return fetch_checkpoint(Settings(model=str(folder), **settings), weights=False)


def footprint_of(config, folder, engine=EngineName.TORCH):
    return measure_footprint(checkpoint_of(config, folder), torch.bfloat16, engine)
