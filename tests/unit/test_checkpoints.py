"""Checkpoints as they are really published."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from common.config.architecture import Architecture
from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.family import Clip
from common.models.frames import FrameSampler
from support.engines import load, logits_at


def test_shards_may_have_any_names(llama, tmp_path):
    folder, shard = shutil.copytree(llama, tmp_path / "model"), "model.safetensors-00001-of-00001.safetensors"
    names = load_file((folder / "model.safetensors").rename(folder / shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
    assert torch.equal(logits_at(load(folder), [5]), logits_at(load(llama), [5]))


def test_without_a_generation_config_the_config_names_the_stop_tokens(llama, tmp_path):
    config = json.loads((llama / "config.json").read_text()) | {"eos_token_id": [7, 9]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert fetch_checkpoint(Settings(model=str(tmp_path)), weights=False).eos_token_ids == {7, 9}


def test_a_language_model_that_was_cut_from_a_multimodal_one_takes_only_text():
    config = {"model_type": "qwen2", "vision_start_token_id": 5, "image_token_id": 6}
    assert Architecture.of(config, prefers_general=False).family is None


@pytest.mark.parametrize("name", ["Glm4v", "Glm46V", "MiniCPMV4_6", "Qwen2VL", "Gemma4", "InternVL"])
def test_every_processor_gives_the_frames_that_a_client_asks_for(name):
    sampler, clip = FrameSampler(getattr(transformers, f"{name}VideoProcessor")()), Clip(300, 30.0, 64, 96, None)
    for count, fps, expected in ((4, None, 4), (16, None, 16), (None, 0.6, 6), (None, 5, 50), (1000, None, 300)):
        indices = sampler._indices(clip, count, fps)
        assert abs(len(indices) - expected) <= 2 and indices == sorted(indices) and indices[-1] >= 200
