"""Gemma's models."""

from architectures.chats import Chat, by_role
from architectures.configs import WIDTH
from architectures.recipe import Recipe, square
from architectures.weights import LOUD_PIXELS

_CHAT_3 = Chat(
    "<start_of_turn>user\n{}\n\n",
    "<start_of_turn>user\n{}<end_of_turn>\n",
    "<start_of_turn>model\n{}<end_of_turn>\n",
    "<end_of_turn>",
    bos="<bos>",
    start="<bos>",
    folds_system=True,
    trims=True,
)
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2}

_GEMMA3 = Recipe(
    _CHAT_3,
    markers={"image": "<start_of_image>"},
    named={"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    images=square(168),
    processor={"image_seq_length": 36},
)
_GEMMA3_SIZES = {
    "vision_config": {"image_size": 168, "patch_size": 14, "vision_use_head": False},
    "mm_tokens_per_image": 36,
}
_GEMMA4 = Recipe(
    by_role("<|turn>ROLE\n{}<turn|>\n", "<turn|>", assistant="model", bos="<bos>", start="<bos>", trims=True),
    markers={"image": "<|image|>", "video": "<|video|>"},
    named={
        "image": "<|image|>",
        "boi": "<|image>",
        "eoi": "<image|>",
        "audio": "<|audio|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
    },
    tokens={"video": "<|video|>"},
    text={**_LAYERS, "global_head_dim": 64, "final_logit_softcapping": 30.0},
    vision={"model_type": "gemma4_vision", "position_embedding_size": 1024, "default_output_length": 70},
    gains={"q_norm": 0.4},  # it does not scale its scores, and sharp attention magnifies rounding
    images={"max_soft_tokens": 70},
    videos={"num_frames": 4},
    processor={"image_seq_length": 70},
)


RECIPES = {
    "gemma3": _GEMMA3.but(text=_LAYERS, config=_GEMMA3_SIZES),
    "gemma4": _GEMMA4.but(
        markers={"audio": "<|audio|>"},
        text={"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        config={"audio_config": {"model_type": "gemma4_audio", "subsampling_conv_channels": [128, 8]}},
    ),
    "gemma4_large": _GEMMA4.but(
        model_type="gemma4",
        text={
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
        vision={"standardize": True},
    ),
    "gemma4_unified": _GEMMA4.but(
        markers={"audio": "<|audio|>"},
        vision={"model_type": "gemma4_unified_vision", "mm_embed_dim": WIDTH, "mm_posemb_size": 128},
        config={"audio_config": {"model_type": "gemma4_unified_audio"}},
    ),
    "diffusion_gemma": _GEMMA4.but(
        processor_of="gemma4",
        text={"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        config={"canvas_length": 12},
    ),
    "t5gemma2": _GEMMA3.but(config={"encoder": _GEMMA3_SIZES}, gains=LOUD_PIXELS),
    "paligemma": Recipe(
        Chat("{}\n", "{}", "\n{}<eos>", "<eos>", bos="<bos>", prompt="", media_first=True),
        markers={"image": "<image>"},
        tokens={"image": "<image>"},
        config={"projection_dim": WIDTH, "hidden_size": WIDTH},
        vision={"image_size": 84},
        images={**square(84), "image_seq_length": 36},
    ),
}
