"""The whole cluster on the GPU path, with random weights and no network."""

import os
from functools import partial
from importlib.util import find_spec

import pytest

from support import families
from support.clips import moving, video, video_part
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.devices import INTERPRET, ON_GPU, interprets, needs_gpu
from support.media import picture, user
from support.reference import Reference

LAYOUTS = {"split": ["--prefill", 1, "--decode", 1, *ALWAYS_HAND_OFF], "worker": ["--workers", 1]}
BFLOAT16_MARGIN = 0.5  # of logits that spread over about 10
needs_nixl = pytest.mark.skipif(not find_spec("nixl"), reason="needs the `nixl` extra")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    families.save_qwen3_vl(folder := tmp_path_factory.mktemp("qwen3-vl"))
    return folder, Reference(folder)


def check_nearly_best(reference, completion, messages, max_tokens):
    """Rounding changes an answer, so the reference follows this one, and must find each token about the best."""
    tokens, inputs = completion["choices"][0]["token_ids"], reference.inputs(messages, {})
    prompt = inputs["input_ids"][0].tolist()
    assert completion["prompt_token_ids"] == prompt
    out = reference.model.generate(
        **inputs,
        max_new_tokens=len(tokens),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    shortfalls = [float(logits.max() - logits[0, token]) for logits, token in zip(out.logits, tokens, strict=True)]
    assert max(shortfalls) < BFLOAT16_MARGIN, shortfalls


@pytest.mark.parametrize(
    ("device", "layout", "dtype", "transport"),
    [
        pytest.param("cpu", "split", "float32", "shm", marks=[interprets, pytest.mark.slow]),
        pytest.param("cuda", "worker", "bfloat16", "auto", marks=ON_GPU),
        pytest.param("cuda", "split", "float32", "auto", marks=ON_GPU),
        pytest.param("cuda", "split", "bfloat16", "tcp", marks=ON_GPU),
        pytest.param("cuda", "split", "float32", "nixl", marks=[*ON_GPU, needs_nixl]),
    ],
)
def test_answers_equal_the_reference(model, device, layout, dtype, transport):
    (folder, reference), is_interpreted = model, device == "cpu"
    check = reference.check if dtype == "float32" else partial(check_nearly_best, reference)
    batch = [user(picture(1, (130, 70)), "What?"), user("Text."), user(video_part(video(moving(4, (64, 64)), fps=2)))]
    flags = ["--device", device, "--dtype", dtype, "--kernels", "triton", "--transport", transport, *LAYOUTS[layout]]
    max_tokens = 3 if is_interpreted else 40
    with Cluster(folder) as cluster:
        environment = os.environ | (INTERPRET if is_interpreted else {})
        cluster.up(*flags, "--kv-cache-size", "16MiB", "--chunk-tokens", 50, env=environment)
        for messages in batch:
            check(cluster.chat(messages, max_tokens), messages, max_tokens)
        for messages, completion in zip(batch, cluster.chat_at_once(batch, max_tokens), strict=True):
            check(completion, messages, max_tokens)
        cluster.settle()
        assert {tuple(node["transports"]) for node in cluster.nodes()} == {(transport.replace("auto", "shm"),)}
        assert {(node["device"].partition(":")[0], node["kernels"]) for node in cluster.nodes()} == {(device, "triton")}


@pytest.mark.gpu
@needs_gpu
def test_one_gpu_gets_an_encoder_and_a_worker(model):
    (folder, reference), messages = model, user(picture(1, (130, 70)), "What?")
    with Cluster(folder) as cluster:
        cluster.up("--device", "cuda:0", "--dtype", "float32")
        assert sorted(node["role"] for node in cluster.nodes()) == ["encode", "worker"]
        reference.check(cluster.chat(messages, 8), messages, 8)
        assert "Context: about" in cluster.log()


@pytest.mark.gpu
@needs_gpu
def test_the_defaults_serve_with_an_allocator_whose_memory_peers_may_not_open(model):
    """Where CUDA IPC cannot import expandable segments, as in most containers, the nodes fall back to tcp."""
    (folder, reference), messages = model, user(picture(1, (130, 70)), "What?")
    with Cluster(folder) as cluster:
        cluster.up(env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
        check_nearly_best(reference, cluster.chat(messages, 40), messages, 40)
        cluster.settle()


@pytest.mark.gpu
@needs_gpu
@pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="VLLM_PYTHON must name a Python with the `vllm` extra")
@pytest.mark.timeout(900)
def test_vllm_with_its_own_defaults_equals_the_reference(model):
    """Compiled, with graphs and asynchronous scheduling, and with pools sized from free memory."""
    (folder, reference), batch = model, [user(picture(1, (130, 70)), "What?"), user("Text.")]
    with Cluster(folder) as cluster:
        cluster.up("--engine", "vllm", "--device", "cuda", "--dtype", "float32", *LAYOUTS["split"])
        for messages, completion in zip(batch, cluster.chat_at_once(batch, 40), strict=True):
            reference.check(completion, messages, 40)
        cluster.settle()
        assert cluster.node("encode")["transports"] == ["shm"]
