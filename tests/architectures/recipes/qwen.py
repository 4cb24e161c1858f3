"""Qwen's models, and those that take their processors."""

from architectures.chats import CHATML, HELPFUL_CHATML, LFM, by_role
from architectures.configs import WIDTH
from architectures.recipe import Recipe, area
from architectures.weights import QUIET_ATTENTION, SHARP_ATTENTION

MROPE = {"mrope_section": [4, 6, 6]}
INTERLEAVED_MROPE = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
LOUD_FULL_ATTENTION = {"self_attn.o_proj": 4.0}  # in a hybrid, only these layers see positions
_PATCHES_OF_16 = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

QWEN2 = Recipe(
    HELPFUL_CHATML,
    markers={kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")},
    tokens={
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
    },
    images=area(28),
    videos=area(28, 50),
)
QWEN3 = QWEN2.but(chat=CHATML.but(drops_late_system=True), images=area(32) | _PATCHES_OF_16, videos=area(32, 400))
_QWEN3_VL = QWEN3.but(text={"num_hidden_layers": 3, "rope": INTERLEAVED_MROPE}, vision={"num_position_embeddings": 36})
_QWEN3_5 = QWEN3.but(
    chat=QWEN3.chat.but(prompt="<|im_start|>assistant\n<think>\n"),
    text={**HYBRID, "head_dim": 64, "rope": INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5}},
    vision={"num_position_embeddings": 36},
)

_QWEN4 = _QWEN3_5.but(text={"layer_types": ["linear_attention", "indexed_attention"] * 2})

RECIPES = {
    "qwen2_vl": QWEN2.but(text={"rope": MROPE}, vision={"hidden_size": WIDTH}),
    "qwen3_5": _QWEN3_5,
    "qwen2_5_vl": QWEN2.but(text={"rope": MROPE}, vision={"window_size": 56}),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL.but(processor_of="qwen3_vl", gains=SHARP_ATTENTION),
    "qwen3_5_moe": _QWEN3_5,
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4,
    "qwen4_exp": _QWEN4.but(
        text={
            "indexer_n_heads": 16,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 64,
            "indexer_budget": 64,
            "indexer_compress_ratio": 4,
            "ple_embed_dim": WIDTH,
        }
    ),
    "cosmos3_omni": _QWEN3_VL.but(processor_of="qwen3_vl"),
    "cosmos3_edge": QWEN3.but(
        text={"rope": {"mrope_section": [6, 5, 5]}},
        videos={"return_metadata": True},
        tokenizer={"return_mm_token_type_ids": True},
        gains=SHARP_ATTENTION,
    ),
    "lfm3_vl": QWEN3.but(chat=LFM, text={"layer_types": ["conv", "sliding_attention", "full_attention"]}),
    "llava_onevision1_5": QWEN2.but(images={"temporal_patch_size": 1}, videos={"temporal_patch_size": 1}),
    "hyperclovax_vision_v2": QWEN2.but(chat=CHATML, vision={"window_size": 56}, gains=QUIET_ATTENTION),
    "exaone4_5": QWEN2.but(
        chat=by_role("<|ROLE|>\n{}<|endofturn|>\n", "<|endofturn|>"),
        markers={kind: f"<vision><|{kind}_pad|></vision>" for kind in ("image", "video")},
        vision={"window_size": 56},
    ),
    "video_llama_3": QWEN2.but(
        markers={"image": "<|image_pad|>\n", "video": "<|video_pad|>\n"}, vision={"patch_size": 14}, images=area(14)
    ),
}
