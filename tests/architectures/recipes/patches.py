"""Models that take an image whole, at about its own size, as one sequence of patches."""

from architectures.chats import CHATML, COHERE, Chat
from architectures.configs import TOWER_WIDTH, WAVELENGTH, WIDTH, WINDOW
from architectures.recipe import Recipe, area
from architectures.recipes.qwen import INTERLEAVED_MROPE, MROPE, QWEN3
from architectures.weights import QUIET_MLP, SHARP_ATTENTION

_KINDS = ("image", "video")
_ERNIE = Chat("{}\n", "User: {}\n", "Assistant: {}<|end_of_sentence|>", "</s>", start="<|begin_of_sentence|>")
_HUNYUAN = Chat("{}<hy_System>", "{}<hy_User>", "{}<hy_Assistant>", "<hy_Assistant>", start="<hy_begin>")


def _wrappers(start, middle, end, kinds=_KINDS):
    """Markers and tokens, for families that spell them alike for each kind."""
    spelled = {kind: [token.replace("KIND", kind.upper()) for token in (start, middle, end)] for kind in kinds}
    return {
        "markers": {kind: "".join(tokens) for kind, tokens in spelled.items()},
        "named": {
            name: token
            for kind, tokens in spelled.items()
            for name, token in zip((f"{kind}_start", kind, f"{kind}_end"), tokens, strict=True)
        },
    }


RECIPES = {
    "ernie4_5_vl_moe": Recipe(
        _ERNIE,
        **_wrappers("<|KIND_START|>", "<|KIND_PLACEHOLDER|>", "<|KIND_END|>"),
        text={"moe_intermediate_size": [64, 32], "rope": {"mrope_section": [6, 6, 4]}},
        images=area(28),
        videos=area(28, 20) | {"draw_on_frames": False, "min_frames": 4},
        gains=SHARP_ATTENTION,  # it has no font to draw times with
    ),
    "paddleocr_vl": Recipe(
        _ERNIE.but(media_first=True),
        **_wrappers("<|KIND_START|>", "<|KIND_PLACEHOLDER|>", "<|KIND_END|>", ["image"]),
        tokens={"video": "<|video_pad|>", "vision_start": "<|IMAGE_START|>", "vision_end": "<|IMAGE_END|>"},
        text={"rope": MROPE},
        vision={"image_size": 84},
        images=area(28),
    ),
    "cohere_compass": QWEN3.but(
        chat=COHERE,
        markers={kind: f"<|VISION_START|><|{kind.upper()}_PAD|><|VISION_END|>" for kind in _KINDS},
        tokens={name: token.upper() for name, token in QWEN3.tokens.items()},
        text={
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": WINDOW,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": WAVELENGTH, **INTERLEAVED_MROPE},
                "full_attention": None,
            },
        },
        gains=QUIET_MLP,
    ),
    "hunyuan_vl": Recipe(
        _HUNYUAN,
        **_wrappers("<hy_KIND_START>", "<hy_KIND>", "<hy_KIND_END>", ["image"]),
        tokens={
            "im_start": "<hy_IMAGE_START>",
            "im_end": "<hy_IMAGE_END>",
            "im_newline": "<hy_NEWLINE>",
            "eod": "<hy_eod>",
            "sep": "<hy_sep>",
        },
        text={"head_dim": 32, "rope": {"mrope_section": [4, 4, 4, 4]}},
        vision={"max_image_size": 512},
        images=area(32),
    ),
    "hy_v4_vl": Recipe(
        _HUNYUAN,
        markers={kind: f"<hy_{kind}_start><|{kind}_pad|><hy_{kind}_end>" for kind in _KINDS},
        tokens={kind: f"<|{kind}_pad|>" for kind in _KINDS},
        text={"num_key_value_heads": 4, "rope": {"mrope_section": [6, 5, 5]}},
        vision={"max_image_size": 512},
        images=area(32),
        videos=area(32),
    ),
    "kimi_k25": Recipe(
        Chat(
            *(f"<|im_{role}|>{role}<|im_middle|>{{}}<|im_end|>" for role in ("system", "user", "assistant")),
            "<|im_end|>",
        ),
        markers={
            "image": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
            "video": "<|kimi_k25_video_placeholder|>\n",
        },
        tokens={
            "image": "<|media_pad|>",
            "video": "<|kimi_k25_video_placeholder|>",
            "vision_start": "<|media_begin|>",
            "vision_end": "<|media_end|>",
        },
        config={"projection_hidden_size": TOWER_WIDTH},
        text={"num_key_value_heads": 4},
        vision={"pos_emb_height": 8, "pos_emb_width": 8},
        images={"max_patches": 800},
    ),
    "minimax_m3_vl": Recipe(
        Chat("]~b]system\n{}[e~[\n", "]~b]user\n{}[e~[\n", "]~b]ai\n{}[e~[\n", "[e~[", start="]~!b["),
        markers={kind: f"]<]{kind}[>[" for kind in _KINDS},
        tokens={kind: f"]<]{kind}[>[" for kind in _KINDS},
        controls=("]~!b[", "]~b]", "]<]start of image[>[", "]<]end of image[>["),
        config={"merged_hidden_size": 4 * WIDTH},
        text={"rotary_dim": 16},
        images=area(28),
    ),
    "ovis2_5": Recipe(
        CHATML,
        markers={"image": "<image>\n", "video": "<video>\n"},
        named={
            **{kind: f"<{kind}>" for kind in _KINDS},
            **{f"{kind}_{edge}": f"<ovis_{kind}_{edge}>" for kind in _KINDS for edge in ("start", "end")},
        },
        vision={"image_size": 96},
        images=area(32),
        videos=area(32, 20),
    ),
}
