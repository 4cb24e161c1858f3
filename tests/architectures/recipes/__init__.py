"""The recipes, by name."""

from architectures.recipes import audio, gemma, llava, qwen, tiled

RECIPES = {name: recipe for group in (audio, gemma, llava, qwen, tiled) for name, recipe in group.RECIPES.items()}
UNMADE = {"granite_speech": "its feature extractor needs torchaudio"}
