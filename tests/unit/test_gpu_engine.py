"""The Triton kernels, decode graphs and the sizing of the KV pool."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from common.device.compute import Compute
from common.engine.sampling.sampler import Sampler
from common.engine.sampling.scorer import Scorer
from common.engine.torch.attention import attention_for
from common.engine.torch.kv_pool import BlockLayout, KvPool, KvShape
from common.engine.torch.runner import rows_to_sample
from common.engine.torch.span import Span
from common.engine.torch.step_layout import StepLayout, pack_layout
from common.engine.torch.torch_attention import TorchAttention
from common.kernels.native import Kernels
from common.scheduling.blocks import blocks_for
from common.scheduling.sampling_params import LogitBias, SamplingParams
from support import tiny
from support.devices import INTERPRET, ON_GPU, interprets, needs_gpu
from support.engines import BLOCKS, GREEDY, TOKENS, load, logits_at
from support.text_models import MODELS, logits_beside_a_stream, reference_logits


@pytest.fixture(params=[pytest.param("cpu", marks=interprets), pytest.param("cuda", marks=ON_GPU)])
def device(request, monkeypatch):
    for name, value in INTERPRET.items() if request.param == "cpu" else ():
        monkeypatch.setenv(name, value)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 8, "tie_word_embeddings": True}),
        ("qwen3", {"num_attention_heads": 6, "head_dim": 80}),
    ],
    ids=str,
)
def test_logits_equal_the_reference(tmp_path, device, model_type, config):
    folder = tiny.save_text_model(tmp_path, model_type, **config)
    engine = load(folder, kernels="triton", device=device, max_batch=4)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    for ends in ([1, 20, 21, 32, 69, 70], [68, 69]):
        torch.testing.assert_close(logits_at(engine, ends).cpu(), expected[[e - 1 for e in ends]], atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_as_close_as_plain_torch(llama, device, dtype):
    if (device, dtype) == ("cpu", "bfloat16"):
        pytest.skip("Triton's interpreter has no bfloat16")
    exact = logits_at(load(llama, kernels="torch"), [30, 31, 70])
    ours, plain = (
        (logits_at(load(llama, kernels=kernels, dtype=dtype, device=device), [30, 31, 70]).cpu() - exact).norm()
        for kernels in ("triton", "torch")
    )
    assert ours < 1.5 * plain


def test_a_padded_batch_gives_each_sequence_its_own_logits_and_spares_the_other_blocks(llama, device):
    engine, plain = load(llama, kernels="triton", device=device, max_batch=8), load(llama, kernels="torch")
    lengths, tables = (3, 70, 17), ([7], BLOCKS, [3, 1])
    for each in (engine, plain):
        each.step([Span(TOKENS, 0, end - 1, table, None) for end, table in zip(lengths, tables, strict=True)])
    spans = [
        Span(TOKENS, end - 1, end, table, GREEDY, position_delta=-2) for end, table in zip(lengths, tables, strict=True)
    ]
    torch.testing.assert_close(engine.logits(spans).cpu(), plain.logits(spans), atol=3e-4, rtol=1e-4)
    torch.testing.assert_close(engine.kv.tensors[0][:-1].cpu(), plain.kv.tensors[0][:-1], atol=3e-4, rtol=1e-4)
    assert engine.kv.tensors[0][-1].any()  # where the padding row wrote


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mistral", "qwen3_next"])
def test_a_models_own_module_gives_the_reference_logits(tmp_path, device, model_type):
    folder = tiny.save_text_model(tmp_path, model_type, **MODELS[model_type])
    engine = load(folder, kernels="triton", device=device, kv_cache_size=1 << 23)
    torch.testing.assert_close(logits_beside_a_stream(engine).cpu(), reference_logits(folder), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kernels", ["native", "torch", "triton"])
def test_attention_keeps_to_its_bounds(device, kernels):
    """A window of 9 tokens, and an image whose tokens all see each other."""
    if kernels == "native" and device == "cuda":
        pytest.skip("they run only on a CPU")
    q, k, v = torch.randn(3, 70, 2, 32, generator=torch.Generator().manual_seed(0)).to(device)
    bounds = [(min(max(0, at - 8), 30), 55) if 30 <= at < 55 else (max(0, at - 8), at + 1) for at in range(70)]
    bounds, keys = torch.tensor(bounds, dtype=torch.int32, device=device), torch.arange(70, device=device)
    mask = (bounds[:, :1] <= keys) & (keys < bounds[:, 1:])
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask).transpose(0, 1)
    native = Kernels(torch.float32) if kernels == "native" else None
    compute = Compute(torch.device(device), torch.float32, native, [], uses_triton=kernels == "triton")
    kv = KvPool(12, BlockLayout([KvShape(1, 2, 32)]), compute, shared=False).tensors[0]
    for start, end in ((0, 25), (25, 69), (69, 70)):
        attention = attention_for(compute, kv, [Span(TOKENS, start, end, BLOCKS, None)], bounds[start:end].clone())
        attention.store(0, k[start:end], v[start:end])
        torch.testing.assert_close(attention.attend(0, q[start:end]), expected[start:end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [5000, 100])
def test_split_histories_give_the_same_attention(device, window, monkeypatch):
    """A long and a short stream, and a prompt's chunk after a long history."""
    monkeypatch.setattr("common.engine.torch.triton_attention.work_shares", lambda _: 64)
    compute, chunks = Compute(torch.device(device), torch.float32, None, [], True), [(4399, 4400), (9, 10), (500, 520)]
    generator = torch.Generator().manual_seed(0)
    kv = torch.randn(280, 1, 2, 1, 16, 16, generator=generator).to(device)
    spans = [Span([], *chunk, torch.randperm(280, generator=generator).tolist(), None) for chunk in chunks]
    bounds = [(max(0, at - window), at + 1) for chunk in chunks for at in range(*chunk)]
    bounds, queries = torch.tensor(bounds, dtype=torch.int32), torch.randn(22, 2, 16, generator=generator)
    ours = attention_for(compute, kv, spans, bounds.to(device)).attend(0, queries.to(device))
    torch.testing.assert_close(ours.cpu(), TorchAttention(kv.cpu(), spans, bounds).attend(0, queries))


@given(st.lists(st.integers(1, 200) | st.integers(1, 260_000), min_size=1, max_size=40), st.integers(1, 528))
def test_no_history_is_much_of_a_decode_step_and_all_tasks_fit_its_graph(lengths, shares):
    spans = [Span([], length - 1, length, range(blocks_for(length)), None) for length in lengths]
    packed, layout = pack_layout(spans, shares, StepLayout.for_graph(len(spans), shares))
    rows, tasks = packed[: layout.tasks_at].reshape(-1, 4), packed[layout.tasks_at : layout.tables_at].reshape(-1, 6)
    row, _, position, table, _, splits = tasks[tasks[:, 1] > 0].T
    assert np.array_equal(np.bincount(row), rows[:, 3]) and rows[-1, 2] + rows[-1, 3] <= layout.partials
    assert np.array_equal(packed[layout.tables_at + table + position // 16], rows[row, 0])
    assert ((position + 1) / splits).max() <= max(256, sum(lengths) / shares + 1)


def test_the_kernels_noise_follows_the_distribution_and_the_seed_and_step_alone(device):
    odds, scorer = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15], device=device), Scorer(uses_triton=True)
    due = [(Sampler(SamplingParams(1, seed=seed), 1), [0] * length) for seed in (1, -(2**63)) for length in (1, 2)]
    scores, alone = odds.log().repeat(4, 1000), odds.log().repeat(1, 1000)
    scorer.score(scores, due)
    scorer.score(alone, due[3:])
    shares = scores.view(-1, 5).argmax(1).bincount() / 4000
    torch.testing.assert_close(shares, odds, atol=0.03, rtol=0)
    assert torch.equal(scores[3], alone[0]) and len(scores[:, 0].unique()) == 4


@pytest.mark.parametrize("is_stored_twice", [False, True])
def test_a_tied_head_is_held_once(tmp_path, is_stored_twice):
    folder = tiny.save_text_model(tmp_path, "llama", tie_word_embeddings=True)
    if is_stored_twice:
        tensors = load_file(folder / "model.safetensors")
        save_file(
            tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors"
        )
    model = load(folder, kernels="torch")._model
    assert model._transformer._head.keywords["weight"] is model._embedding


def test_a_nan_embedding_harms_no_other_request(llama, device):
    engine = load(llama, kernels="triton", device=device)
    good = Span(TOKENS, 0, 9, [1], GREEDY)
    bad = Span(TOKENS, 0, 15, [0], GREEDY, [(2, torch.full((3, 72), torch.nan, device=device))])
    expected = engine.step([good])
    assert engine.step([bad, good]) == [None, *expected]
    assert engine.step([Span(TOKENS, 0, 9, [0], GREEDY)]) == expected


@pytest.mark.gpu
@needs_gpu
def test_a_step_does_not_wait_for_the_device_before_it_has_chosen(llama):
    engine = load(llama, device="cuda", max_batch=4)
    params = SamplingParams(
        9, top_p=0.9, top_k=40, presence_penalty=1, repetition_penalty=1.1, logit_bias=LogitBias.of({3: 1})
    )
    spans = [Span(TOKENS, 69, 70, BLOCKS, Sampler(params, 60)), Span(TOKENS, 4, 5, [1], GREEDY)]
    expected = engine.step(spans)
    torch.cuda.set_sync_debug_mode("error")
    try:
        chosen = engine.scorer.choose(engine.logits(spans), rows_to_sample(spans))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert chosen.tolist() == expected


def test_the_step_that_sizes_a_gpus_pool_runs_and_spares_the_blocks_in_use(llama):
    engine = load(llama, kernels="torch", max_batch=4)
    logits_at(engine, [70])
    before = engine.kv.data.clone()
    engine._profile_run(chunk_tokens=64, max_batch=4)
    assert torch.equal(engine.kv.data.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.gpu
@needs_gpu
def test_the_pool_fills_most_of_its_share(llama):
    engine = load(llama, device="cuda", max_batch=4, kv_cache_size=None, gpu_memory_share=0.4)
    assert 0.25 < engine.kv.data.nbytes / torch.cuda.mem_get_info()[1] < 0.4


_FAULT = """
import torch
from common.device.copies import exit_if_faulted

device = torch.device("cuda:0")
exit_if_faulted(device)
print("healthy", flush=True)
torch.zeros(1, device=device)[torch.tensor([9], device=device)]
exit_if_faulted(device)
"""


@pytest.mark.gpu
@needs_gpu
def test_a_faulted_context_ends_its_process():
    result = subprocess.run([sys.executable, "-c", _FAULT], capture_output=True, text=True)
    assert (result.returncode, result.stdout[:7]) == (1, "healthy") and "cuda:0 has faulted" in result.stderr


@pytest.mark.slow
@interprets
@pytest.mark.parametrize(
    ("shape", "capability", "dtype", "shared_kib"),
    [
        ("Qwen3-8B", 75, "float16", 64),
        ("SmolLM2-135M", 80, "float32", 163),
        ("Qwen2.5-7B", 89, "bfloat16", 99),
        ("Qwen3-8B", 90, "bfloat16", 99),  # an H100 has more, but the kernels must also fit smaller GPUs
    ],
)
def test_steps_compile_once_for_a_gpu_and_take_few_launches_and_no_wait(shape, capability, dtype, shared_kib):
    command = [sys.executable, "-m", "support.launches", shape, str(capability), dtype]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    decode, *with_prompts = steps = found["steps"]
    assert 0 < max(found["shared_bytes"].values()) <= shared_kib << 10
    assert all(9 * found["layers"] < step["model"] <= 10 * found["layers"] + 20 for step in steps)
    assert all(step["sampling"] == decode["sampling"] < 60 for step in steps)  # from 1 row to 257
    assert {step["kernels"] for step in with_prompts} == {decode["kernels"] + 1}
