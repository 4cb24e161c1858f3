"""`--quantization int8`: the kernels against their twin, and both against float32."""

import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import common.kernels
from common.engine.torch.span import Span
from common.errors import StartupError
from common.kernels.int8 import FOR_LANGUAGE, FOR_TOWERS
from common.kernels.modules import accelerate, quantize_in_torch
from common.kernels.native import Kernels
from support import tiny
from support.engines import GREEDY, TOKENS, VARIANTS, load, logits_at
from triptych.options import load_settings, with_engine_args
from triptych.settings import UpSettings


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


def error(values, expected):
    return float((values - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("variant", "int8"),
    [(variant, FOR_LANGUAGE) for variant in VARIANTS]
    + [("host", FOR_TOWERS)]
    + [pytest.param(variant, FOR_TOWERS, marks=pytest.mark.slow) for variant in ("paired", "amx")],
    ids=str,
)
def test_products_equal_their_twin(variant, int8):
    kernels = Kernels(torch.bfloat16, VARIANTS[variant], int8)
    for rows, inputs, outputs in ((1, 64, 64), (2, 90, 200), (7, 330, 64), (19, 130, 77), (200, 576, 1100)):
        x, weight, bias = random(rows, inputs), random(outputs, inputs), random(outputs)
        result = kernels.linear(kernels.pack(weight, bias), x)
        assert error(result, int8.linear(x, int8.rounded_weight(weight), bias)) < 3e-4  # a rare tie rounds apart
        assert 1e-3 < error(result, F.linear(x, weight, bias)) < 0.015


@pytest.mark.parametrize("variant", VARIANTS)
def test_extreme_rows_neither_saturate_nor_reach_other_rows(variant):
    kernels, weight, x = (
        Kernels(torch.bfloat16, VARIANTS[variant], FOR_LANGUAGE),
        torch.zeros(64, 128),
        torch.zeros(5, 128),
    )
    weight[:, ::64], x[0, ::64], x[1, ::64] = 1, 1, -1  # mixed, every level is the largest
    x[3, 70], x[4, 3] = torch.nan, torch.inf
    result = kernels.linear(kernels.pack(weight, None), x)
    torch.testing.assert_close(result[:3], F.linear(x[:3], weight))
    assert not result[3:].isfinite().any()


def test_a_huge_input_leaves_the_others_their_precision():
    kernels, x, weight = Kernels(torch.bfloat16, int8=FOR_LANGUAGE), random(8, 1536), random(64, 1536)
    x[:, 100], weight[:, 100] = 256, 0
    assert error(kernels.linear(kernels.pack(weight, None), x), F.linear(x, weight)) < 0.06  # one scale would give 0.6


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_do_not_depend_on_chunks_or_batch(llama, variant):
    engine = load(llama, Kernels(torch.bfloat16, VARIANTS[variant], FOR_LANGUAGE))
    whole = logits_at(engine, [70])[-1]
    assert torch.equal(logits_at(engine, list(range(1, 71)))[-1], whole)
    assert torch.equal(logits_at(engine, [3, 40, 70], [Span(TOKENS[::-1], 0, 23, [20, 21], GREEDY)])[-1], whole)


@pytest.mark.parametrize("model_type", ["qwen3", "phi3"])
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_logits_stay_near_those_of_float32(tmp_path, model_type, kernels):
    folder, ends = tiny.save_text_model(tmp_path, model_type), [30, 31, 70]
    engine = load(folder, kernels=kernels, quantization="int8")
    assert 2e-3 < error(logits_at(engine, ends), logits_at(load(folder), ends)) < 0.1
    assert str(engine.compute) == f"float32 int8 on cpu with {kernels} kernels"


@pytest.mark.parametrize("is_native", [True, False])
def test_a_layer_inside_a_router_is_not_quantized(is_native):
    block = nn.ModuleDict({name: nn.Sequential(nn.Linear(64, 128)) for name in ("router", "mlp")}).requires_grad_(False)
    x = random(3, 64)
    expected = {name: part(x) for name, part in block.items()}
    if is_native:
        accelerate(block, Kernels(torch.float32, int8=FOR_LANGUAGE))
    else:
        quantize_in_torch(block, FOR_LANGUAGE)
    assert error(block["router"](x), expected["router"]) < 1e-5 < error(block["mlp"](x), expected["mlp"])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(
    ("processor", "instruction"), [("sapphirerapids", "tdpbssd"), ("cooperlake", "vpdpbusd"), ("alderlake", "vpdpbusd")]
)
def test_the_kernels_assemble_for_other_processors(tmp_path, processor, instruction):
    source = Path(common.kernels.__file__).with_name("kernels.c")
    flags = ["-O1", f"-march={processor}", "-fopenmp", "-DBFLOAT16=1", "-save-temps"]
    subprocess.run(["cc", *flags, "-c", source], cwd=tmp_path, check=True)
    assert instruction in (tmp_path / "kernels.s").read_text()


def test_each_engine_takes_its_own_methods():
    def settings(**flags):
        return with_engine_args(load_settings(UpSettings, flags, None), [])

    on_vllm = settings(engine="vllm", quantization="fp8")
    assert (on_vllm.quantization, on_vllm.engine_args) == (None, "--quantization=fp8")
    with pytest.raises(StartupError, match="--quantization: --engine torch has only int8, not 'fp8'"):
        settings(quantization="fp8")
    with pytest.raises(StartupError, match="--quantization: int8 is for --engine torch"):
        settings(engine="vllm", quantization="int8")
