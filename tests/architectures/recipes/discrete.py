"""Models that turn an image into tokens of their own vocabulary."""

from architectures.chats import VICUNA, Chat
from architectures.recipe import Recipe
from architectures.recipes.fixed import PLAIN, SMALL_VQ

_CODES = 64
_DIGITS_AS_LETTERS = str.maketrans("0123456789", "ABCDEFGHIJ")

RECIPES = {
    "chameleon": Recipe(
        PLAIN.but(bos="<s>", media_first=False),
        markers={"image": "<image>"},
        named={"image": "<image>", "boi": "<racm3:break>", "eoi": "<eoss>", "sep": "<reserved08706>"},
        controls=tuple(f"IMGIMG{code}Z".translate(_DIGITS_AS_LETTERS) for code in range(_CODES)),
        config={"vq_config": SMALL_VQ | {"num_embeddings": _CODES, "resolution": 96}},
        images={"size": {"shortest_edge": 96}, "crop_size": {"height": 96, "width": 96}},
        processor={"image_seq_length": 36},
    ),
    "emu3": Recipe(
        VICUNA.but(bos="<|extra_203|>", eos="<|extra_204|>"),
        markers={"image": "<image>"},
        named={
            "image": "<image>",
            "boi": "<|image start|>",
            "eoi": "<|image end|>",
            "image_wrapper": "<|image token|>",
            "eof": "<|extra_201|>",
        },
        controls=("<|extra_200|>", *(f"<|visual token {code:06}|>" for code in range(_CODES))),
        config={"vq_config": SMALL_VQ | {"codebook_size": _CODES, "channel_multiplier": [1, 1, 1, 1]}},
        images={"min_pixels": 32**2, "max_pixels": 96**2},
    ),
    "apertus1p5": Recipe(
        Chat(
            *(f"<|{role}_start|>{{}}<|{role}_end|>" for role in ("system", "user", "assistant")),
            "<|assistant_end|>",
            bos="<s>",
            start="<s>",
        ),
        markers={"image": "<|image|>", "audio": "<|audio|>"},
        named={
            "image": "<|image|>",
            "boi": "<|img_start|>",
            "eoi": "<|img_end|>",
            "image_wrapper": "<|img_token_start|>",
            "eol": "<|img_end_of_row|>",
            "audio": "<|audio|>",
            "boa": "<|audio_start|>",
            "eoa": "<|audio_end|>",
        },
        controls=tuple(f"<|{kind} token {code}|>" for kind in ("visual", "audio") for code in range(_CODES)),
        ids={"image_token_offset": "<|visual token 0|>", "audio_token_offset": "<|audio token 0|>"},
        config={"audio_config": {"codebook_size": _CODES, "codebook_dim": 32, "num_filters": 4}},
        vision=SMALL_VQ | {"codebook_size": _CODES},
        images={"size": {"min_pixels": 64**2, "max_pixels": 160**2}},
    ),
}
