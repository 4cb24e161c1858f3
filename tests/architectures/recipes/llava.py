"""LLaVA's models."""

from architectures.chats import CHATML, GRANITE, VICUNA, Chat
from architectures.recipe import Recipe, square

_SIDE = 84
_SQUARE = square(_SIDE)
_CROPPED = {"size": {"shortest_edge": _SIDE}, "crop_size": {"height": _SIDE, "width": _SIDE}}
_GRIDS = {"image_grid_pinpoints": [[_SIDE * y, _SIDE * x] for y, x in ((1, 2), (2, 1), (2, 2), (3, 1), (1, 3))]}

_LLAVA = Recipe(
    VICUNA,
    markers={"image": "<image>\n"},
    tokens={"image": "<image>"},
    vision={"image_size": _SIDE, "patch_size": 14, "num_hidden_layers": 3},
    images=_CROPPED,
    processor={"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
)
_NEXT = _LLAVA.but(config=_GRIDS, images=_GRIDS)
_VIDEO = {"markers": {"video": "<video>\n"}, "tokens": {"video": "<video>"}, "videos": _CROPPED}


RECIPES = {
    "llava_next_video": _NEXT.but(**_VIDEO),
    "llava_onevision": Recipe(
        CHATML.but(media_first=True),
        markers={"image": "<image>\n", "video": "<video>\n"},
        tokens={"image": "<image>", "video": "<video>"},
        config=_GRIDS,
        vision=_LLAVA.vision,
        images=_SQUARE | _GRIDS,
        videos=_SQUARE,
        processor={"num_image_tokens": 36, "vision_feature_select_strategy": "full"},
    ),
    "llava": _LLAVA.but(config={"image_seq_length": 36}),
    "vipllava": _LLAVA.but(
        chat=Chat("{}", "###Human: {}", "###Assistant: {}", "</s>", "<s>", prompt="###Assistant:", media_first=True),
        config={"vision_feature_layer": [-2, -3], "image_seq_length": 36},
    ),
    "llava_next": _NEXT.but(
        chat=Chat(
            "<<SYS>>\n{}\n<</SYS>>\n\n", "[INST] {} [/INST]", " {}</s> ", "</s>", "<s>", prompt="", media_first=True
        )
    ),
    "video_llava": _LLAVA.but(**_VIDEO),
    "granite4_vision": _NEXT.but(
        chat=GRANITE.but(media_first=True),
        config={
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-1, 0], [-2, 1]],
            "spatial_target_layers": [0, 1, 2, 3],
        },
        text={"num_hidden_layers": 4, "attention_multiplier": 0.18},
        vision={"hidden_size": 64},
        processor={"downsample_rate": "1/2"},
    ),
}
