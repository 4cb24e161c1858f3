"""The whole cluster on the GPU path, with random weights and no network."""

import os
from pathlib import Path

import pytest

from support import families
from support.clips import moving, video, video_part
from support.cluster import Cluster
from support.devices import INTERPRET, ON_GPU, interprets, needs_gpu
from support.media import picture, user
from support.reference import Reference


@pytest.mark.parametrize(
    ("device", "transport"),
    [pytest.param("cpu", "shm", marks=[interprets, pytest.mark.slow])]
    + [pytest.param("cuda", transport, marks=ON_GPU) for transport in ("shm", "tcp", "nixl")],
)
def test_answers_equal_the_reference(tmp_path, device, transport):
    families.save_qwen3_vl(tmp_path)
    reference, is_interpreted = Reference(tmp_path), device == "cpu"
    batch = [user(picture(1, (130, 70)), "What?"), user("Text."), user(video_part(video(moving(4, (64, 64)), fps=2)))]
    flags = ["--device", device, "--dtype", "float32", "--kernels", "triton", "--transport", transport]
    max_tokens = 3 if is_interpreted else 40
    with Cluster(tmp_path) as cluster:
        environment = os.environ | (INTERPRET if is_interpreted else {})
        cluster.up(*flags, "--prefill", 1, "--kv-cache-size", "16MiB", "--chunk-tokens", 50, env=environment)
        for messages in batch:
            reference.check(cluster.chat(messages, max_tokens), messages, max_tokens)
        for messages, completion in zip(batch, cluster.chat_at_once(batch, max_tokens), strict=True):
            reference.check(completion, messages, max_tokens)
        cluster.settle()
        assert [node["transports"] for node in cluster.nodes()] == [[transport]] * 3
        assert {(node["device"].partition(":")[0], node["kernels"]) for node in cluster.nodes()} == {(device, "triton")}


@pytest.mark.gpu
@needs_gpu
@pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="VLLM_PYTHON must name a Python with the `vllm` extra")
@pytest.mark.timeout(900)
def test_vllm_with_its_own_defaults_equals_the_reference(tmp_path):
    """Compiled, with graphs and asynchronous scheduling, and with pools sized from free memory."""
    families.save_qwen3_vl(tmp_path)
    reference, batch = Reference(tmp_path), [user(picture(1, (130, 70)), "What?"), user("Text.")]
    with Cluster(tmp_path) as cluster:
        cluster.up("--engine", "vllm", "--prefill", 1, "--device", "cuda", "--dtype", "float32")
        for messages, completion in zip(batch, cluster.chat_at_once(batch, 40), strict=True):
            reference.check(completion, messages, 40)
        cluster.settle()
        assert cluster.node("encode")["transports"] == ["shm"]


@pytest.mark.gpu
@needs_gpu
def test_one_gpu_gets_an_encoder_and_a_worker_and_the_launcher_holds_none_of_it(tmp_path):
    families.save_qwen3_vl(tmp_path)
    messages = user(picture(1, (130, 70)), "What?")
    with Cluster(tmp_path) as cluster:
        cluster.up("--device", "cuda:0", "--dtype", "float32")
        assert sorted(node["role"] for node in cluster.nodes()) == ["encode", "worker"]
        Reference(tmp_path).check(cluster.chat(messages, 8), messages, 8)
        assert "Context: about" in cluster.log()
        assert "/dev/nvidia-uvm" not in Path(f"/proc/{cluster.launcher['pid']}/maps").read_text()
