"""Checkpoints in the format that llm-compressor publishes, against colocated vLLM."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.colocated import Colocated
from support.completions import complete, save_with_tokenizer, words
from support.media import picture, user

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

COMPUTE = "--dtype", "float32", "--device", "cpu", "--threads", 1
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
TOKENS = 32


def quantize(source, folder):
    """W8A8: int8 weights with a scale for each row, in the language model's layers alone."""
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if re.fullmatch(r"model\.(text_model\.)?layers\..*_proj\.weight", key)]:
        weights[f"{key}_scale"] = scale = weights[key].abs().amax(1, keepdim=True) / 127
        weights[key] = (weights[key] / scale).round().to(torch.int8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    scheme = {
        "targets": ["Linear"],
        "weights": INT8 | {"strategy": "channel", "dynamic": False},
        "input_activations": INT8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*vision_model.*", "re:.*connector.*"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("has_tower", [False, True])
def test_int8_equals_colocated_vllm(has_tower, tiny_vlm, tmp_path):
    source = tiny_vlm if has_tower else save_with_tokenizer(tmp_path / "float", tiny_vlm, "llama")
    model = quantize(source, tmp_path / "int8")
    prompts = [user(picture(seed), "What is this?") if has_tower else words(seed, 100) for seed in range(3)]
    colocated = Colocated(model, prompts, TOKENS)
    assert len({tuple(colocated.tokens(index)) for index in range(3)}) == 3
    nodes = [(role, *COMPUTE, "--kv-cache-size", "8MiB") for role in ("prefill", "decode")]
    with Cluster(model, engine="vllm") as cluster:
        cluster.start_roles(nodes + [("encode", *COMPUTE)] * has_tower, *ALWAYS_HAND_OFF)
        for index, prompt in enumerate(prompts):
            colocated.check(index, complete(cluster, prompt, TOKENS)[0])
        cluster.settle()
        assert cluster.count("prefill", "handoffs") == 3
