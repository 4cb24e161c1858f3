"""Models that cut an image into tiles or rows, often with text tokens between them."""

from architectures.chats import Chat
from architectures.recipe import Recipe


def square(side):
    return {"size": {"height": side, "width": side}}


_INTERNVL = Recipe(
    markers={"image": "<IMG_CONTEXT>\n", "video": "<video>\n"},
    named={"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"},
    tokens={"image": "<IMG_CONTEXT>"},
    config={"image_seq_length": 16},
    vision={"image_size": [112, 112]},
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

RECIPES = {
    "internvl": _INTERNVL.but(config={"tie_word_embeddings": False}),
    "mistral3": _MISTRAL,
}
