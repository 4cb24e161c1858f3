"""Models whose decoder reads an image through cross-attention."""

from architectures.chats import IDEFICS, by_role
from architectures.configs import TOWER_WIDTH, WIDTH
from architectures.recipe import Recipe, square
from architectures.recipes.fixed import PLAIN
from architectures.weights import QUIET_ATTENTION, SHARP_ATTENTION

RECIPES = {
    "mllama": Recipe(
        by_role(
            "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>",
            "<|eot_id|>",
            bos="<|begin_of_text|>",
            start="<|begin_of_text|>",
        ),
        markers={"image": "<|image|>"},
        tokens={"image": "<|image|>"},
        controls=("<|python_tag|>",),
        text={"num_hidden_layers": 3, "cross_attention_layers": [1]},
        vision={
            "image_size": 56,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 2 * TOWER_WIDTH,
        },
        images=square(56),
        gains=SHARP_ATTENTION,
    ),
    "idefics": Recipe(
        IDEFICS.but(bos="<s>"),
        markers={"image": "<image>"},
        controls=("<fake_token_around_image>",),
        vision={"image_size": 84},
        images={"image_size": 84},
    ),
    "florence2": Recipe(
        PLAIN.but(bos="<s>"),
        markers={"image": ""},
        named={"image": "<image>"},
        vision={
            "depths": [1] * 4,
            "embed_dim": [16, 16, 32, 32],
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
            "projection_dim": WIDTH,
        },
        images=square(192) | {"do_center_crop": False, "image_seq_length": 37},
        gains=QUIET_ATTENTION,
    ),
}
