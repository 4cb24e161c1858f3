"""Put a processor, a config and weights together in a folder."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from architectures.configs import make_config
from architectures.processors import make_processor
from architectures.recipes import RECIPES, UNMADE
from architectures.weights import randomize

_IMAGE_MODELS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_MODELS = {**modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, **_IMAGE_MODELS}
NAMES = tuple(dict.fromkeys([*_IMAGE_MODELS, "gemma4_large", "audioflamingo3", "glmasr", "granite_speech"]))


def save(name, folder, **changes):
    """Write the same checkpoint each time. Raises NotImplementedError, with the reason, where there is no recipe."""
    if name not in RECIPES:
        raise NotImplementedError(f"no tiny {name}: {UNMADE.get(name, 'it has no recipe')}")
    recipe = RECIPES[name].but(**changes)
    model_type = recipe.model_type or name
    processor = make_processor(recipe.processor_of or model_type, recipe)
    tokenizer = processor.tokenizer
    config = make_config(model_type, recipe, tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(hf, _MODELS[model_type])(config)
    randomize(model, tokenizer.added_tokens_decoder, recipe.gains)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    processor.save_pretrained(folder)
    model.save_pretrained(folder)
    if model_type.endswith("_thinker"):
        _as_part_of_an_omni_model(folder)
    return folder


def _as_part_of_an_omni_model(folder):
    """That is how thinkers are published. This one has no talker."""
    thinker = json.loads((folder / "config.json").read_text())
    model_type = thinker["model_type"].removesuffix("_thinker")
    config = {"model_type": model_type, "thinker_config": thinker, "enable_audio_output": False}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"thinker.{name}": tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
