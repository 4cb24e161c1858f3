"""Qwen's models, and those that take their processors."""

from architectures.chats import CHATML, HELPFUL_CHATML
from architectures.configs import WIDTH
from architectures.recipe import Recipe


def area(side, most=200):
    """Limits on the pixels of an image whose tokens each cover `side` by `side`."""
    return {"size": {"shortest_edge": 4 * side**2, "longest_edge": most * side**2}}


MROPE = {"mrope_section": [4, 6, 6]}
INTERLEAVED_MROPE = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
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
_QWEN3_5 = QWEN3.but(
    chat=QWEN3.chat.but(prompt="<|im_start|>assistant\n<think>\n"),
    text={**HYBRID, "head_dim": 64, "rope": INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5}},
    vision={"num_position_embeddings": 36},
)

RECIPES = {
    "qwen2_vl": QWEN2.but(text={"rope": MROPE}, vision={"hidden_size": WIDTH}),
    "qwen3_5": _QWEN3_5,
}
