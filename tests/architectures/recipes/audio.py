"""Models that take only sound."""

from architectures.chats import HELPFUL_CHATML, by_role
from architectures.recipe import Recipe

RECIPES = {
    "audioflamingo3": Recipe(
        HELPFUL_CHATML.but(media_first=True),
        markers={"audio": "<sound>"},
        tokens={"audio": "<sound>"},
        sounds={"feature_size": 128},
    ),
    "glmasr": Recipe(
        by_role("<|ROLE|>\n{}", "<|endoftext|>"),
        markers={"audio": "<|begin_of_audio|><|pad|><|end_of_audio|><|user|>\n"},
        tokens={"audio": "<|pad|>"},
        config={"audio_config": {"intermediate_size": 128}},  # the projector takes four frames as one
        sounds={"feature_size": 128},
    ),
}
