"""Checkpoints as they are really published."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from safetensors.torch import load_file

from common.config.architecture import Architecture
from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.family import Clip
from common.models.frames import FrameSampler
from support import tiny
from support.engines import load, logits_at


def test_shards_may_have_any_names(llama, tmp_path):
    folder, shard = shutil.copytree(llama, tmp_path / "model"), "model.safetensors-00001-of-00001.safetensors"
    names = load_file((folder / "model.safetensors").rename(folder / shard))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
    assert torch.equal(logits_at(load(folder), [5]), logits_at(load(llama), [5]))


def test_the_hub_is_asked_about_a_commit_only_if_a_file_is_missing(tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    folder = tiny.small_files(tiny.SMOLVLM)
    shutil.copytree(folder.parents[1] / "trees", tmp_path / folder.parents[1].name / "trees")
    copy = tmp_path / folder.relative_to(Path(HF_HUB_CACHE).resolve())
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    fetch = "from common.config.checkpoint import *; "
    fetch += f"fetch_checkpoint(Settings(model='{tiny.SMOLVLM}', revision='{folder.name}'), weights=False)"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*", "no_proxy": "*"}
        variables |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        subprocess.run([sys.executable, "-c", fetch], env=os.environ | variables, check=True)
        assert not asked
        (copy / "tokenizer.json").unlink()
        assert subprocess.run([sys.executable, "-c", fetch], env=os.environ | variables).returncode
        assert any(path.endswith("/tokenizer.json") for path in asked)
        hub.shutdown()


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
