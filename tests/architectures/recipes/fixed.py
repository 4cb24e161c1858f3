"""Models that give every image the same number of tokens."""

from architectures.chats import DEEPSEEK, HELPFUL_CHATML, IDEFICS, Chat
from architectures.configs import WIDTH
from architectures.recipe import Recipe, square
from architectures.weights import SHARP_ATTENTION

PLAIN = Chat("{}\n", "{}\n", "{}\n", "</s>", media_first=True)
SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1, 1, 1, 1], "num_res_blocks": 1, "latent_channels": 32}

_DEEPSEEK_VL = Recipe(
    DEEPSEEK,
    markers={"image": "<image_placeholder>"},
    named={"image": "<image_placeholder>"},
    vision={"image_size": 96, "vision_use_head": False},
    images=square(96),
    processor={"num_image_tokens": 36},
)
_GOT = Recipe(  # its processor writes 256 tokens for any size
    HELPFUL_CHATML,
    markers={"image": "<img><imgpad></img>\n"},
    tokens={"image": "<imgpad>"},
    config={"image_seq_length": 256},
    vision={"image_size": 256, "patch_size": 4},
    images=square(256),
)
_BLIP = Recipe(  # its processor puts the image first
    PLAIN,
    markers={"image": ""},
    tokens={"image": "<image>"},
    vision={"image_size": 84},
    images=square(84),
    gains=SHARP_ATTENTION,
    processor={"num_query_tokens": 32},
)

RECIPES = {
    "deepseek_vl": _DEEPSEEK_VL,
    "deepseek_vl_hybrid": _DEEPSEEK_VL.but(
        config={"high_res_vision_config": {"image_size": 256}},
        images={"high_res_size": square(256)["size"]},
    ),
    "janus": _DEEPSEEK_VL.but(
        named={"boi": "<begin_of_image>", "eoi": "<end_of_image>"},
        config={
            "vq_config": SMALL_VQ | {"num_embeddings": 64, "projection_dim": WIDTH, "image_token_embed_dim": WIDTH}
        },
        vision={"projection_dim": WIDTH, "num_image_tokens": 36},
    ),
    "got_ocr2": _GOT,
    "pp_chart2table": _GOT.but(markers={"image": f"<img>{'<imgpad>' * 256}</img>\n"}),
    "idefics2": Recipe(
        IDEFICS.but(bos="<s>"),
        markers={"image": "<image>"},
        tokens={"image": "<image>"},
        controls=("<fake_token_around_image>",),
        config={"perceiver_config": {"hidden_size": WIDTH, "resampler_depth": 1, "resampler_n_heads": 2}},
        vision={"patch_size": 14},
        images={"size": {"shortest_edge": 84, "longest_edge": 224}},
    ),
    "blip-2": _BLIP,
    "instructblip": _BLIP,
}
