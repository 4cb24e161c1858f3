"""Models that cut an image into tiles or rows, often with text tokens between them."""

from dataclasses import replace

from architectures.chats import CHATML, COHERE, GRANITE, HELPFUL_CHATML, IDEFICS, LFM, Chat, by_role
from architectures.configs import WIDTH, WINDOW
from architectures.recipe import Recipe, square
from architectures.weights import LOUD_PIXELS, QUIET_MLP, SHARP_ATTENTION

_INTERNVL = Recipe(
    markers={"image": "<IMG_CONTEXT>\n", "video": "<video>\n"},
    named={"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"},
    tokens={"image": "<IMG_CONTEXT>"},
    config={"image_seq_length": 16},
    vision={"image_size": [112, 112]},
    gains=SHARP_ATTENTION,
    images=square(112),
    videos=square(112),
    processor={"image_seq_length": 16},
)
_MISTRAL = Recipe(
    Chat("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>", "</s>", bos="<s>", start="<s>"),
    markers={"image": "[IMG]"},
    tokens={"image": "[IMG]"},
    controls=("[IMG_BREAK]", "[IMG_END]"),
    config={"tie_word_embeddings": False},
    vision={"image_size": 336},
    images={"size": {"longest_edge": 336}, "patch_size": 14},
    processor={"patch_size": 14, "spatial_merge_size": 2},
)

_OVIS_MARKS = ("<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>")
_COHERE_TILES = {"image_size": 112, "patch_size": 14, "vision_use_head": False}
_IDEFICS3 = Recipe(
    IDEFICS.but(start="<|begin_of_text|>"),
    markers={"image": "<image>"},
    tokens={"image": "<image>"},
    controls=(
        "<fake_token_around_image>",
        "<global-img>",
        *(f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)),
    ),
    vision={"image_size": 128, "patch_size": 16},
    images={"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}},
    processor={"image_seq_len": 16},
)

RECIPES = {
    "internvl": _INTERNVL.but(config={"tie_word_embeddings": False}),
    "mistral3": _MISTRAL,
    "qianfan_ocr": replace(_INTERNVL, markers={"image": "<image>"}),
    "mistral_large4": _MISTRAL.but(text={"num_key_value_heads": 4}),
    "lighton_ocr": _MISTRAL.but(
        chat=CHATML,
        markers={"image": "<|image_pad|>"},
        named={"image": "<|image_pad|>", "image_break": "<|vision_pad|>", "image_end": "<|vision_end|>"},
        gains=SHARP_ATTENTION,
    ),
    "aya_vision": Recipe(
        COHERE,
        markers={"image": "<image>"},
        tokens={"image": "<|IMG_PATCH|>"},
        controls=("<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_LINE_BREAK|>"),
        vision=_COHERE_TILES,
        images=square(112) | {"max_patches": 6},
        processor={"img_size": 112},
    ),
    "cohere2_vision": Recipe(
        COHERE,
        markers={"image": "<|IMG_PATCH|>"},
        named={
            "image": "<|IMG_PATCH|>",
            "boi": "<|START_OF_IMG|>",
            "eoi": "<|END_OF_IMG|>",
            "img_line_break": "<|IMG_LINE_BREAK|>",
        },
        vision=_COHERE_TILES,
        images=square(112) | {"patch_size": 4},
        gains=QUIET_MLP,
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3.but(
        chat=IDEFICS.but(start="<|im_start|>"), markers={"video": "<video>"}, videos=_IDEFICS3.images
    ),
    "granite_docling": replace(_IDEFICS3, images=square(128) | {"max_patches": 6}).but(
        chat=GRANITE,
        text={
            "num_hidden_layers": 3,
            "attention_multiplier": 0.18,
            "embedding_multiplier": 2.0,
            "residual_multiplier": 0.8,
        },
        vision={"patch_size": 8},
        gains=SHARP_ATTENTION,
    ),
    "lfm2_vl": Recipe(
        LFM,
        markers={"image": "<image>"},
        named={
            "image": "<image>",
            "image_start": "<|image_start|>",
            "image_end": "<|image_end|>",
            "image_thumbnail": "<|img_thumbnail|>",
        },
        controls=tuple(f"<|img_row_{y}_col_{x}|>" for y in range(1, 11) for x in range(1, 11)),
        text={"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
        vision={"vision_use_head": False},
        images={"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 16},
        gains=LOUD_PIXELS,
    ),
    "llama4": Recipe(
        by_role(
            "<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>",
            "<|eot|>",
            bos="<|begin_of_text|>",
            start="<|begin_of_text|>",
        ),
        markers={"image": "<|image|>"},
        tokens={"image": "<|patch|>", "boi": "<|image_start|>", "eoi": "<|image_end|>"},
        controls=("<|tile_x_separator|>", "<|tile_y_separator|>"),
        vision={
            "image_size": 112,
            "intermediate_size": 128,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
            "vision_output_dim": 64,
        },
        images=square(112) | {"max_patches": 6},
        gains=SHARP_ATTENTION,
    ),
    "ovis2": Recipe(
        HELPFUL_CHATML,
        markers={"image": "<image>\n"},
        tokens={"image": "<IMG_ATOM>"},
        controls=_OVIS_MARKS,
        ids={"visual_indicator_token_ids": list(_OVIS_MARKS)},
        config={"hidden_size": WIDTH},
        vision={"image_size": 112, "hidden_stride": 2},
        images=square(112) | {"crop_to_patches": True},
        processor={"image_seq_length": 16},
    ),
    "step3p7": Recipe(
        markers={"image": "<im_patch>"},
        tokens={"image": "<im_patch>"},
        controls=("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>"),
        text={
            "layer_types": ["full_attention", "sliding_attention"],
            "sliding_window": WINDOW,
            "rope_parameters": None,
        },
        vision={"image_size": 336, "mlp_ratio": 2.0},
        images=square(336) | {"patch_size": 224},
    ),
    "aria": Recipe(
        markers={"image": "<fim_prefix><|img|><fim_suffix>"},
        named={"image": "<|img|>"},
        vision={"image_size": 490, "patch_size": 14},
        images={"max_image_size": 490},
    ),
}
