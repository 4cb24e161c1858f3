"""The plan of GPUs' memory, with published models on published cards."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import transformers as hf
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from common.config.settings import EngineName
from common.device.memory import room_bytes
from common.device.sizing import STAGING_BYTES, Pools, process_bytes
from common.engine.vllm.options import ranks_first
from common.errors import StartupError
from common.rpc.protocol import Role
from support.published import GIB, card, checkpoint_of, footprint_of, qwen3_vl, smolvlm2_256m
from triptych.children import plan_cluster, plan_gpus
from triptych.memory_plan import Gpu, plan_memory
from triptych.memory_report import check_plan, describe_plan
from triptych.settings import UpSettings

ROOT = Path(__file__).parents[2]
PHOTO_ROWS = 11_844  # 4032 by 3024 pixels, on Qwen3-VL


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    configs = {"256M": smolvlm2_256m(), "4B": qwen3_vl("4B"), "8B": qwen3_vl("8B")}
    return {name: footprint_of(config, tmp_path_factory.mktemp(name)) for name, config in configs.items()}


def planned(model, gpus, encoders=1, **flags):
    gpus = [card(each, index) if isinstance(each, str) else each for index, each in enumerate(gpus)]
    plan = plan_memory(model, gpus, up := UpSettings(**flags), encoders)
    check_plan(plan, model, gpus, up, encoders)
    return plan


def layout(plan):
    return " ".join(f"{node.role}@{','.join(str(gpu.index) for gpu in node.gpus)}" for node in plan.nodes)


def test_the_weights_are_the_published_counts(models):
    counts = {name: (model.weights + model.tower.weights) // 2 for name, model in models.items()}
    assert counts == {"256M": 256_484_928, "4B": 4_437_815_808, "8B": 8_767_123_696}  # the 4B's head is tied
    assert (models["8B"].tower.weights, models["8B"].kv_per_token) == (2 * 576_388_336, 144 << 10)


@pytest.mark.parametrize("engine", ["torch", "vllm"])
@pytest.mark.parametrize(
    ("name", "gpu", "least_tokens"),
    [("256M", "4 GB", 8192), ("4B", "T4", PHOTO_ROWS), ("8B", "L4", 10_000), ("8B", "RTX 4090", PHOTO_ROWS)],
)
def test_one_gpu_holds_an_encoder_and_a_worker(models, name, gpu, least_tokens, engine):
    model, plan = models[name], planned(models[name], [gpu], engine=engine)
    encoder, worker = plan.nodes
    assert layout(plan) == "encode@0 worker@0" and plan.context >= least_tokens
    assert sum(encoder.memory) + sum(worker.memory) < card(gpu).free_bytes
    assert worker.memory.embeddings >= plan.context * model.tower.row
    largest_piece = min(plan.context, model.tower.largest_piece_rows)
    assert encoder.memory.embeddings >= largest_piece * model.tower.row
    assert encoder.memory.activations >= largest_piece * model.tower.activations_per_row
    assert f"{worker.kv_tokens:,} tokens" in describe_plan(plan, model)


def colocated_vllm_kv_bytes(model, gpu):
    """As vLLM 0.32's `determine_available_memory` has it with its defaults: 0.92 of the GPU, less what it holds.

    This is an upper bound. Its profile encodes a picture of 16,384 rows, of which only the tensors that must be alive
    in the tower's last MLP count here. Its graphs and libraries count as nothing.
    """
    patches, hidden, inner, pixels, row = 4 * 16_384, 1152, 4304, 1536, 4096
    profile = 2 * (patches * (pixels + 2 * hidden + 2 * inner) + 3 * 16_384 * row)
    buffers = 2 * 4 * 8192 * row  # a step's input, and its three deepstack levels
    return 0.92 * gpu.total_bytes - model.weights - model.tower.weights - buffers - profile


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_on_80_gb_the_8b_has_most_of_vllms_kv_and_its_whole_context(models, engine):
    plan = planned(models["8B"], ["H100"], engine=engine)
    assert plan.nodes[1].memory.kv >= 0.85 * colocated_vllm_kv_bytes(models["8B"], card("H100"))
    assert plan.context == 262_144 and plan.nodes[1].flags["max_batch"] == 256


@pytest.mark.parametrize(("name", "gpu"), [("256M", "4 GB"), ("4B", "T4"), ("8B", "L4"), ("8B", "H100")])
def test_a_worker_that_measures_what_was_estimated_comes_to_the_planned_kv(models, name, gpu):
    model, gpu = models[name], card(gpu)
    encoder, worker = planned(model, [gpu]).nodes
    held = worker.memory.weights + worker.memory.overhead - process_bytes(gpu.total_bytes)
    step = (worker.memory.activations - STAGING_BYTES) * 2 // 3
    for neighbour in (0, sum(encoder.memory)):  # whichever loads first
        free = gpu.free_bytes - held - neighbour
        room = room_bytes(
            free=free, total=gpu.total_bytes, share=worker.flags["gpu_memory_share"], held=held, step=step
        )
        tokens = Pools(model.tower.row, None).kv_tokens(room, model.kv_per_token, model.context)
        assert tokens == pytest.approx(worker.kv_tokens, rel=0.002)


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        (["H100"], {"prefill": 1}, "encode@0 prefill@0 decode@0"),
        (["H100"] * 2, {"prefill": 1}, "encode@0 prefill@0 decode@1"),
        (["H100"] * 3, {"prefill": 1}, "encode@2 prefill@0 decode@1"),
        (["H100"] * 3, {}, "encode@0 encode@1 encode@2 worker@0 worker@1 worker@2"),
        (["H100"] * 2, {"workers": 2}, "encode@0 encode@1 worker@0 worker@1"),
        (["H100"] * 2, {"workers": 2, "encode": 1}, "encode@0 worker@0 worker@1"),
        (["H100"] * 3, {"workers": 1}, "encode@1 worker@0"),
        (["H100"] * 3, {"workers": 1, "prefill": 1, "decode": 1}, "encode@0 prefill@0 worker@1 decode@2"),
        (["H100"] * 4, {"engine": "vllm", "tensor_parallel_size": 2}, "encode@0 encode@2 worker@0,1 worker@2,3"),
        (["T4"] * 2, {"engine": "vllm", "tensor_parallel_size": 2}, "encode@0 worker@0,1"),
        (["L4"] * 2, {}, "encode@1 worker@0"),  # beside an encoder, a worker would hold no photo
        (["T4", "A100"], {}, "encode@0 worker@1"),
        (["4 GB", "A100"], {}, "encode@1 worker@1"),
        ([card("H100", used_gib=75), "H100"], {}, "encode@1 worker@1"),
    ],
)
def test_the_layout_follows_the_gpus(models, gpus, flags, expected):
    assert layout(planned(models["8B"], gpus, **flags)) == expected


def test_a_gpu_keeps_room_for_the_context_of_each_node_that_reads_from_it(models):
    def unplanned_bytes(**flags):
        nodes = planned(models["8B"], ["H100"] * 2, **flags).nodes
        return [card("H100").free_bytes - sum(sum(n.memory) for n in nodes if n.gpus[0].index == i) for i in (0, 1)]

    context = process_bytes(card("H100").total_bytes)
    of_prefill, of_decode = unplanned_bytes(prefill=1)
    assert of_prefill - of_decode > context
    assert min(unplanned_bytes(workers=2)) > context > max(unplanned_bytes(prefill=1, transport="tcp"))


def test_what_the_operator_sets_is_kept(models):
    sizes = {"kv_cache_size": GIB, "embedding_cache_size": GIB // 4, "max_batch": 7, "chunk_tokens": 300}
    encoder, worker = planned(models["4B"], ["L4"], gpu_memory_share=0.7, **sizes).nodes
    assert worker.memory.kv == pytest.approx(GIB, rel=1e-3)
    assert worker.memory.embeddings == encoder.memory.embeddings == GIB // 4
    assert (worker.flags["max_batch"], worker.flags["chunk_tokens"]) == (7, 300)
    assert worker.flags["gpu_memory_share"] + sum(encoder.memory) / card("L4").total_bytes <= 0.7


def test_the_plan_needs_no_weights_and_becomes_the_nodes_flags(tmp_path, monkeypatch):
    """An encoder on the T4 would take float16, and the worker bfloat16."""
    monkeypatch.setattr(
        "triptych.children.find_gpus", lambda *_: [card("L4"), replace(card("T4", 1), has_bfloat16=False)]
    )
    checkpoint = checkpoint_of(qwen3_vl("8B"), tmp_path)
    plan, _ = plan_gpus(UpSettings(), checkpoint)
    _, encoder, worker = plan_cluster(UpSettings(), checkpoint, plan)
    assert {"--device=cuda:0", f"--encode-batch-rows={plan.nodes[0].flags['encode_batch_rows']}"} <= {
        *encoder.arguments
    }
    assert {"worker", "--max-batch=32", f"--gpu-memory-share={plan.nodes[1].flags['gpu_memory_share']}"} <= {
        *worker.arguments
    }
    assert not any(each.startswith("--kv-cache-size") for each in worker.arguments)


@pytest.mark.parametrize(
    ("gpu", "flags", "advice"),
    [
        (card("T4"), {}, "a GPU of 24 GB\n- 2 GPUs like GPU 0, with --engine vllm --tensor-parallel-size 2"),
        (card("L4"), {"prefill": 1}, "Try:\n- --workers 1"),
        (card("L4"), {"kv_cache_size": 8 * GIB}, "Try:\n- less than, or no, --kv-cache-size"),
        (card("L4", used_gib=5), {}, "Try:\n- stopping the other programs"),
    ],
)
def test_a_model_that_cannot_fit_is_told_what_would(models, gpu, flags, advice):
    with pytest.raises(StartupError, match=re.escape(advice)):
        planned(models["8B"], [gpu], **flags)


def test_no_model_is_refused_on_a_guess(models):
    assert not planned(replace(models["8B"], knows_weights=False), ["T4"]).fits
    assert not planned(models["8B"], ["T4"], engine="vllm", engine_args="--quantization fp8").fits
    assert not planned(replace(models["8B"], knows_rest=False, kv_per_token=GIB), ["L4"]).fits
    with pytest.raises(StartupError, match="does not fit"):
        planned(replace(models["8B"], knows_rest=False), ["T4"])
    assert layout(planned(None, ["4 GB"])) == "encode@0 worker@0"


def test_other_kinds_of_model_are_measured(tmp_path):
    def measured(config, *engine):
        return footprint_of(config, tmp_path / config.model_type, *engine)

    mixtral = measured(hf.MixtralConfig(num_hidden_layers=2))  # 8x7B has 46,702,792,704 in 32 layers
    outer = 2 * 32_000 * 4096 + 4096
    assert (mixtral.weights // 2 - outer) * 16 + outer == 46_702_792_704 and mixtral.tower is None
    hybrid = measured(hf.Qwen3NextConfig(num_hidden_layers=8))  # each fourth layer attends, with 2 heads of 256
    assert hybrid.kv_per_token == 2 * 2 * 2 * 256 * 2 and not hybrid.knows_rest
    latent = measured(hf.DeepseekV3Config(num_hidden_layers=1), EngineName.VLLM)
    assert (latent.kv_per_token, latent.kv_heads) == (2 * (512 + 64), 1)
    whisper = measured(hf.WhisperConfig())  # tiny
    assert (whisper.weights + whisper.tower.weights) // 2 == 37_760_640 and whisper.context == 1504 + 448
    llama = measured(hf.LlamaConfig(num_hidden_layers=8))
    awq = measured(hf.LlamaConfig(num_hidden_layers=8, quantization_config={"quant_method": "awq", "bits": 4}))
    assert 0.3 < awq.weights / llama.weights < 0.4 and not awq.knows_weights


_GPUS = st.lists(st.tuples(st.integers(2 * GIB, 180 * GIB), st.floats(0.05, 0.995)), min_size=1, max_size=5)
_FLAGS = {"prefill": st.integers(1, 3), "workers": st.integers(1, 3), "gpu_memory_share": st.floats(0.1, 1)}
_FLAGS |= {"kv_cache_size": st.integers(1 << 24, 40 * GIB), "embedding_cache_size": st.integers(1 << 20, 9 * GIB)}
_FLAGS |= {"tensor_parallel_size": st.integers(1, 2), "max_batch": st.integers(1, 1024)}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    _GPUS, st.sampled_from(["256M", "4B", "8B", None]), st.integers(0, 3), st.fixed_dictionaries({}, optional=_FLAGS)
)
def test_no_gpu_is_promised_more_than_it_has(models, sizes, name, encoders, flags):
    gpus = [Gpu(index, "", total, int(total * free)) for index, (total, free) in enumerate(sizes)]
    assume(len(gpus) >= flags.get("tensor_parallel_size", 1))
    plan, promised = plan_memory(models.get(name), gpus, UpSettings(engine="vllm", **flags), encoders), Counter()
    for node in plan.nodes if plan.fits else ():
        for gpu in node.gpus:
            promised[gpu] += max(sum(node.memory), node.flags.get("gpu_memory_share", 0) * gpu.total_bytes)
    for gpu, size in promised.items():
        assert size <= min(gpu.free_bytes, flags.get("gpu_memory_share", 1) * gpu.total_bytes) + 1


def test_the_gpu_overlay_and_its_manual_ask_for_what_the_plan_says(models):
    """For the least GPU on which pods with the default settings hold three photos in one prompt."""
    overlay, manual = ROOT / "k8s/overlays/gpu", (ROOT / "docs/operate/kubernetes.md").read_text()
    (generator,) = yaml.safe_load((overlay / "kustomization.yaml").read_text())["configMapGenerator"]
    named = dict(each.removeprefix("TRIPTYCH_").split("=") for each in generator["literals"])
    assert named["MODEL"] == "Qwen/Qwen3-VL-8B-Instruct"
    defaults = {"prefill": 1, "gpu_memory_share": 0.9, "chunk_tokens": 8192, "max_batch": 256}

    def pods(size_gb, **flags):
        gpus = [Gpu(index, "", size := int(0.9 * size_gb * GIB), size) for index in range(3)]
        flags = defaults | {name.lower(): value for name, value in named.items()} | flags
        return plan_memory(models["8B"], gpus, UpSettings(**flags), 1)

    least = next(size for size in (16, 24, 32, 40, 48, 80) if pods(size).context > 3 * PHOTO_ROWS)
    (label_mib,) = re.findall(
        r'gpu\.memory, operator: Gt, values: \["(\d+)"\]', (overlay / "language-node.yaml").read_text()
    )
    assert 24 * 1024 < int(label_mib) < 0.9 * least * 1024 and f"a GPU of {least} GB or more" in manual
    encoder = next(node for node in pods(least).nodes if node.role is Role.ENCODE)
    assert sum(encoder.memory) < 0.9 * 8 * GIB and "8 GB for an encoder" in manual
    smaller = dict(re.findall(r"TRIPTYCH_(GPU_MEMORY_SHARE|CHUNK_TOKENS|MAX_BATCH)=([\d.]+)", manual))
    context = pods(24, **{name.lower(): value for name, value in smaller.items()}).context
    assert f"about {context // 1000},000 tokens" in manual


def test_vllm_ranks_get_their_gpus_and_still_see_the_others():
    assert ranks_first("4,5,GPU-a,GPU-b", 2, 2) == "GPU-a,GPU-b,4,5"
    with pytest.raises(StartupError, match="there are 3"):
        ranks_first("0,1,2", 2, 2)
    with pytest.raises(StartupError, match="there are 1"):
        planned(None, ["H100"], engine="vllm", tensor_parallel_size=2)
