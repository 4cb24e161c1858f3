"""The recipes, by name."""

from architectures.recipes import audio, crops, crossed, discrete, fixed, gemma, glm, llava, omni, patches, qwen, tiled

_GROUPS = (audio, crops, crossed, discrete, fixed, gemma, glm, llava, omni, patches, qwen, tiled)
RECIPES = {name: recipe for group in _GROUPS for name, recipe in group.RECIPES.items()}
_CAPTIONERS = (
    "blip",
    "fuyu",
    "git",
    "instructblipvideo",
    "kosmos-2",
    "kosmos-2.5",
    "pix2struct",
    "pp_formulanet",
    "udop",
)
UNMADE = {
    "vision-encoder-decoder": "it has no default config and no processor of its own",
    **dict.fromkeys(("fast_vlm", "gemma3n", "perception_lm"), "its tower needs timm"),
    "granite_speech": "its feature extractor needs torchaudio",
    "shieldgemma2": "it is a classifier around a gemma3",
    **dict.fromkeys(_CAPTIONERS, "its processor takes no chat template"),
    "evolla": "it takes proteins, not images",
    "mistral4": "it takes only text, and is the language model inside a mistral3",
    **dict.fromkeys(("pi0", "pi05"), "it gives a robot's actions, not text"),
}
