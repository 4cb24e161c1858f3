"""What only nodes on vLLM have: its options, its ranks, and its own copy of real weights."""

import json
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image

from common.rpc.address import reserve_port
from support import tiny
from support.cluster import Cluster, eventually, is_gone
from support.media import user
from support.reference import Reference
from triptych.bench.inputs import sample_photographs

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", tiny.WHISPER], "Whisper needs --engine torch"),
        (["--pipeline-parallel-size", 2], "--pipeline-parallel-size is not supported"),
        (["--kv-transfer-config", '{"kv_connector": "Other", "kv_role": "kv_both"}'], "is set by Triptych"),
        (["--max-modle-len", 5], "unrecognized arguments: --max-modle-len"),
    ],
)
def test_what_it_cannot_do_is_named(tiny_vlm, flags, cause):
    flags = [tiny.by_file(flag, weights=False) if flag == tiny.WHISPER else flag for flag in flags]
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        cluster.start("prefill", "--port", reserve_port(), *flags)
        assert cluster.processes[0].wait(200) == 1 and cause in cluster.log() and "Traceback" not in cluster.log()


def test_an_architecture_that_vllm_lacks_is_refused_before_its_weights_are_read(llama, tmp_path):
    config = json.loads((llama / "config.json").read_text()) | {"architectures": ["UnheardOfForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Cluster(tmp_path, engine="vllm") as cluster:
        cluster.start("worker", "--port", reserve_port(), "--model-impl", "vllm")
        assert cluster.processes[0].wait(200) == 1 and "Traceback" not in cluster.log()
        assert "['UnheardOfForCausalLM'] are not supported" in cluster.log()


def test_a_taken_side_channel_port_is_named(tiny_vlm):
    port = reserve_port()
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        for role in ("prefill", "decode"):
            cluster.start(role, "--port", reserve_port(), "--kv-port", port)
        eventually(lambda: any(process.poll() == 1 for process in cluster.processes))
        assert f"cannot listen on 127.0.0.1:{port}" in cluster.log()


def test_decode_never_gets_kv_that_it_would_misread(tiny_vlm):
    """vLLM's own check lets both of these through, and the answers are wrong."""
    rope = '{"text_config": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}}'
    options = [("prefill",), ("decode", "--block-size", 64), ("decode", "--hf-overrides", rope)]
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        nodes = [("encode",)] + [(*each, "--kv-cache-size", "4MiB") for each in options]
        cluster.start_roles([(*each, "--dtype", "float32") for each in nodes], "--node-wait-s", 1)
        for response in (cluster.http.get("/ready"), cluster.post(user("Hello"))):
            assert response.status_code == 503 and "block-size=64" in response.json()["error"]["message"]
        assert len({node["models"][0]["kv_format"] for node in cluster.nodes() if node["engine"]}) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_node_and_its_ranks_end_together(tiny_vlm, fault):
    with Cluster(tiny_vlm, engine="vllm", patient=False) as cluster:
        for role in ("prefill", "decode"):
            cluster.start(role, "--port", reserve_port(), "--tensor-parallel-size", 2, "--kv-cache-size", "4MiB")
        eventually(lambda: cluster.log().count("ready on") == 2, timeout_s=280)
        prefill, decode = (psutil.Process(process.pid) for process in cluster.processes)
        children = prefill.children(recursive=True) + decode.children(recursive=True)
        getattr(max(prefill.children(), key=lambda child: child.memory_info().rss), fault)()
        decode.kill()
        assert cluster.processes[0].wait(60) == 1
        if fault == "suspend":  # a rank that is killed in the middle of a step may crash the node before it can say so
            assert "a rank of vLLM is frozen" in cluster.log() and "a rank of vLLM has died" in cluster.log()
        eventually(lambda: all(map(is_gone, children)))


def test_real_weights_in_different_folders_equal_the_reference_and_an_option_passes_through(tmp_path, monkeypatch):
    whole, reference = {"do_image_splitting": False}, Reference(tiny.SMOLVLM)
    messages = user(Image.open(sample_photographs()[1]), "What animal is this?")
    exact, engine = ["--dtype", "float32", "--device", "cpu"], ["--kv-cache-size", "256MiB", "--max-model-len", 512]
    folder, ports = f"models--{tiny.SMOLVLM.replace('/', '--')}", [reserve_port() for _ in range(3)]
    (tmp_path / folder).symlink_to(Path(HF_HUB_CACHE, folder))
    with Cluster(tiny.SMOLVLM, engine="vllm") as cluster:
        cluster.start("encode", "--port", ports[0], *exact)
        cluster.start("prefill", "--port", ports[1], *exact, *engine)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        cluster.start("decode", "--port", ports[2], *exact, *engine, forked=False)  # it reads the variable at import
        cluster.start_router([f"127.0.0.1:{port}" for port in ports])
        completion = cluster.chat(messages, 16, mm_processor_kwargs=whole)
        reference.check(completion, messages, 16, mm_processor_kwargs=whole)
        assert "length is 512 tokens" in cluster.post(user("Long. " * 400)).json()["error"]["message"]
