"""Models that take sound as well as pictures, and their relatives."""

from architectures.chats import Chat, by_role
from architectures.configs import TOWER_WIDTH
from architectures.recipe import Recipe, area
from architectures.recipes.qwen import INTERLEAVED_MROPE, MROPE, QWEN2, QWEN3
from architectures.weights import SHARP_ATTENTION


def _thinker(base, processor, **named):
    markers = {kind: named["vision_bos"] + named[kind] + named["vision_eos"] for kind in ("image", "video")}
    return Recipe(
        base.chat,
        markers=markers | {"audio": named["audio_bos"] + named["audio"] + named["audio_eos"]},
        ids={
            "vision_start_token_id": named["vision_bos"],
            "vision_end_token_id": named["vision_eos"],
            "user_token_id": "u",
        },
        tokens={"audio_start": named["audio_bos"], "audio_end": named["audio_eos"]},
        named=named,
        images=base.images,
        videos=base.videos,
        sounds={"feature_size": 128},
        classes={
            "processor": processor,
            "images": "Qwen2VLImageProcessor",
            "videos": "Qwen2VLVideoProcessor",
            "sounds": "WhisperFeatureExtractor",
        },
    )


_MUSE = Recipe(
    by_role(
        "<|start|>ROLE<|message|>{}<|eot|>",
        "<|eot|>",
        assistant="assistant to=user",
        bos="<|begin_of_text|>",
        start="<|begin_of_text|>",
        prompt="<|start|>assistant",
    ),
    markers={"image": "<|patch|>", "video": "<|video|>"},
    tokens={"image": "<|patch|>", "video": "<|video|>"},
    controls=("<|image_start|>", "<|image_end|>", "<|vid_start|>", "<|vid_end|>", "<|vid_frame_separator|>"),
    config={"out_hidden_size": 4 * TOWER_WIDTH},
    vision={"pos_emb_height": 8, "pos_emb_width": 8},
    images={"max_image_tokens": 200},
    videos={"return_metadata": True},
)
_INKLING = Recipe(
    by_role(
        "<|message_ROLE|><|content_text|>{}<|end_message|>",
        "<|content_model_end_sampling|>",
        assistant="model",
        prompt="<|message_model|>",
    ),
    markers={"image": "<|content_image|><|unused_200054|><|end_message|><|message_user|><|content_text|>"},
    tokens={"image": "<|unused_200054|>", "image_bos": "<|content_image|>"},
)

RECIPES = {
    "qwen2_5_omni_thinker": _thinker(
        QWEN2,
        "Qwen2_5OmniProcessor",
        image="<|IMAGE|>",
        video="<|VIDEO|>",
        audio="<|AUDIO|>",
        vision_bos="<|vision_bos|>",
        vision_eos="<|vision_eos|>",
        audio_bos="<|audio_bos|>",
        audio_eos="<|audio_eos|>",
    ).but(text={"rope": MROPE}, vision={"window_size": 56}),
    "qwen3_omni_moe_thinker": _thinker(
        QWEN3,
        "Qwen3OmniMoeProcessor",
        image="<|image_pad|>",
        video="<|video_pad|>",
        audio="<|audio_pad|>",
        vision_bos="<|vision_start|>",
        vision_eos="<|vision_end|>",
        audio_bos="<|audio_start|>",
        audio_eos="<|audio_end|>",
    ).but(text={"num_hidden_layers": 3, "rope": INTERLEAVED_MROPE}, videos=QWEN3.images),
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE.but(
        markers={"audio": "<|audio|>"},
        tokens={"audio": "<|audio|>"},
        controls=(*_MUSE.controls, "<|soft_audio_start|>", "<|soft_audio_end|>"),
        config={"audio_config": {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1], "num_hidden_layers": 4}},
    ),
    "inkling_mm_model": _INKLING.but(
        markers={"audio": "<|content_audio_input|><|unused_200053|><|end_message|><|message_user|><|content_text|>"},
        tokens={"audio": "<|unused_200053|>", "audio_bos": "<|content_audio_input|>"},
        vision={"n_layers": 2},
    ),
    "inkling2": _INKLING.but(text={"route_scale": 1.0}, gains=SHARP_ATTENTION),
    "inkling2_loop": _INKLING.but(
        text={
            "num_hidden_layers": 4,
            "loop_layer_index_start": 1,
            "loop_layer_index_end": 3,
            "n_layers_per_attn_res_block": 1,
        }
    ),
    "dots3_note": Recipe(
        Chat(
            "<|system|>{}<|endofsystem|>",
            "<|user|>{}<|endofuser|>",
            "<|assistant|>{}<|endofassistant|>",
            "<|endofassistant|>",
        ),
        markers={
            "image": "<|img|><|imgpad|><|endofimg|>",
            "video": "<|img|><|video_pad|><|endofimg|>",
            "audio": "<|audio_comp_start|><|audio_comp_pad|><|audio_comp_end|>",
        },
        tokens={"image": "<|imgpad|>", "video": "<|video_pad|>", "audio": "<|audio_comp_pad|>"},
        config={"audio_config": {"adapter_input_size": TOWER_WIDTH}},
        text={
            "num_key_value_heads": 4,
            "head_dim": 128,
            "qk_nope_head_dim": 96,
            "swa_num_attention_heads": 2,
            "swa_num_key_value_heads": 2,
            "swa_q_lora_rank": 32,
            "swa_kv_lora_rank": 64,
        },
        vision={"adapter_in_dim": TOWER_WIDTH},
        images=area(28) | {"temporal_patch_size": 1},
        videos=area(28, 400) | {"temporal_patch_size": 1, "patch_size": 14},
    ),
    "nemotron_h_omni": Recipe(
        markers={"image": "<image>", "video": "<video>", "audio": "<so_embedding>"},
        tokens={"image": "<image>", "video": "<video>", "audio": "<so_embedding>"},
        controls=("<img>", "</img>", "<so_start>", "<so_end>"),
        config={
            "vision_hidden_size": TOWER_WIDTH,
            "audio_config": {
                "model_type": "parakeet_encoder",
                "projection_hidden_size": 64,
                "projection_bias": False,
                "subsampling_conv_channels": 8,
            },
        },
        text={"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2},
        vision={"max_img_size": 512},
        images={"min_num_patches": 16, "max_num_patches": 512},
        videos={"video_target_num_patches": 64, "norm_mean": [0.5] * 3, "norm_std": [0.5] * 3},
        classes={"sounds": "ParakeetFeatureExtractor"},
    ),
}
