"""Both decoders against `transformers`, and the native kernels against their torch twins."""

import json

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMEncoder

from common.engine.torch.span import Span
from common.errors import StartupError
from common.kernels.modules import accelerate
from common.kernels.native import Kernels
from support import tiny
from support.engines import BLOCKS, GREEDY, TOKENS, VARIANTS, load, logits_at

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("mistral", {"num_key_value_heads": 1, "head_dim": 16}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
        ("qwen3", {"num_attention_heads": 14, "hidden_size": 70}),
    ],
)
def test_logits_equal_the_reference(tmp_path, model_type, config):
    folder, ends = tiny.save_text_model(tmp_path, model_type, **config), [1, 20, 21, 32, 69, 70]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0, [e - 1 for e in ends]]
    for kernels in ("native", "torch"):
        torch.testing.assert_close(logits_at(load(folder, kernels=kernels), ends), expected, atol=2e-4, rtol=1e-4)


def test_torch_attention_in_bounded_calls_gives_the_same_logits(llama, monkeypatch):
    others = [Span(TOKENS[first:], 0, 5, [block], GREEDY) for first, block in enumerate((1, 3, 4, 6))]
    spans = [Span(TOKENS, 0, 70, BLOCKS, GREEDY), *others]
    expected, sizes, attend = load(llama, kernels="torch").logits(spans), [], F.scaled_dot_product_attention

    def measured(queries, keys, *arguments, **options):
        sizes.append((len(keys) * keys.shape[2], queries.shape[2]))
        return attend(queries, keys, *arguments, **options)

    monkeypatch.setattr("common.engine.torch.torch_attention._MAX_GATHERED", 16)
    monkeypatch.setattr("common.engine.torch.torch_attention._MAX_SCORES", 600)
    monkeypatch.setattr(F, "scaled_dot_product_attention", measured)
    torch.testing.assert_close(load(llama, kernels="torch").logits(spans), expected, atol=2e-4, rtol=1e-4)
    assert (10, 5) in sizes and max(history * queries for history, queries in sizes) <= 600


@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_kernels_follow_their_twins(llama, variant):
    kernels, generator = Kernels(torch.bfloat16, VARIANTS[variant]), torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).bfloat16().float()

    for rows, inputs, outputs in ((1, 7, 5), (2, 64, 200), (7, 33, 64), (19, 130, 77), (300, 48, 129)):
        x, weight, bias = random(rows, inputs), random(outputs, inputs), random(outputs)
        expected, packed = F.linear(x, weight, bias), kernels.pack(weight, bias)
        torch.testing.assert_close(kernels.linear(packed, x), expected, atol=1e-4, rtol=1e-4)
    for tokens, width in ((1, 8), (50, 72), (145, 64)):
        q, k, v = random(3, 2, tokens, 3, width)
        expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.2).transpose(1, 2)
        torch.testing.assert_close(kernels.attention(q, k, v, 0.2), expected, atol=0.01, rtol=0.01)
    exact = logits_at(load(llama, kernels="torch"), [30, 31, 70])
    twin_error = (logits_at(load(llama, kernels="torch", dtype="bfloat16"), [30, 31, 70]) - exact).norm()
    assert (logits_at(load(llama, kernels), [30, 31, 70]) - exact).norm() < twin_error


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_native_encoder_follows_its_twin(variant):
    config = SmolVLMVisionConfig(hidden_size=72, intermediate_size=301, num_hidden_layers=2, num_attention_heads=3)
    config._attn_implementation = "sdpa"
    twin = tiny.randomized(SmolVLMEncoder(config)).requires_grad_(False).bfloat16()
    x = (torch.randn(2, 145, 72, generator=torch.Generator().manual_seed(0)) + 1).bfloat16()
    rounded, exact = twin(x).last_hidden_state, twin.float()(x.float()).last_hidden_state
    tower = torch.nn.Sequential(twin)
    accelerate(tower, Kernels(torch.bfloat16, VARIANTS[variant]))
    assert tower[0] is not twin
    assert (tower(x).last_hidden_state - exact).norm() < (rounded - exact).norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_native_logits_do_not_depend_on_chunks_or_batch(llama, variant):
    engine = load(llama, Kernels(torch.bfloat16, VARIANTS[variant]))
    others = [Span([5] * 23, 0, 23, [20, 21], GREEDY)]
    whole = logits_at(engine, [70])[-1]
    assert torch.equal(logits_at(engine, list(range(1, 71)))[-1], whole)
    assert torch.equal(logits_at(engine, [3, 40, 70], others)[-1], whole)


def test_native_logits_do_not_depend_on_threads_or_on_rows_without_a_token(llama):
    engine, threads = load(llama, Kernels(torch.bfloat16)), torch.get_num_threads()
    expected, silent = logits_at(engine, [70]), Span([5] * 150, 0, 150, list(range(20, 30)), None)
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert engine.logits([silent]).shape == (0, 1001)
            assert torch.equal(logits_at(engine, [70], [silent]), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", [("native", "torch"), ("torch", "native")])
def test_kv_moves_between_the_two_layouts(llama, dtype, order):
    source, target = (load(llama, kernels=kernels, dtype=dtype) for kernels in order)
    expected = logits_at(source, [69, 70])[-1]
    target.kv.data[BLOCKS] = source.kv.data[BLOCKS]
    target.kv.convert_layout(BLOCKS, source.kv.layout)
    error = (target.logits([Span(TOKENS, 69, 70, BLOCKS, GREEDY)])[0] - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_nan_embedding_harms_no_other_request(llama, kernels):
    engine = load(llama, kernels=kernels)
    good = Span(TOKENS, 0, 9, [1], GREEDY)
    bad = Span(TOKENS, 0, 15, [0], GREEDY, [(2, torch.full((3, 72), torch.nan))])
    expected = engine.step([good])
    assert engine.step([bad, good]) == [None, *expected]
    assert engine.step([Span(TOKENS, 0, 9, [0], GREEDY)]) == expected  # in the block that the bad one used


def test_dummy_weights_need_no_file_and_agree_between_nodes(tmp_path, llama):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    with pytest.raises(StartupError, match="no safetensors"):
        load(tmp_path)
    first, second = (logits_at(load(tmp_path, load_format="dummy"), [70]) for _ in range(2))
    assert torch.equal(first, second) and first.std() > 0


def test_a_config_that_contradicts_the_weights_is_named(tmp_path, llama):
    config = json.loads((llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 91}))
    (tmp_path / "model.safetensors").symlink_to(llama / "model.safetensors")
    with pytest.raises(StartupError, match=r"gate_proj\.weight has shape"):
        load(tmp_path)


def test_without_a_compiler_auto_falls_back_visibly_and_native_fails(llama, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    compute = load(llama).compute
    assert compute.kernels is None and "no-such-compiler" in compute.fallbacks[0]
    with pytest.raises(StartupError, match="--kernels native"):
        load(llama, kernels="native")
