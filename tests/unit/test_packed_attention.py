"""Towers on a GPU attend with one call for each layer. On a CPU, a plain loop stands in for torch's CUDA kernels."""

from itertools import pairwise

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention

from common.kernels.packed_attention import pack_attention, use_packed_attention
from common.models.lean_vision import LeanVision
from support.devices import needs_gpu
from support.operators import Operators

DEPTH = 3
GRIDS = [(1, 12, 10), (1, 4, 6), (1, 8, 4)]
KERNELS = "_flash_attention_forward", "_efficient_attention_forward"
WAITS = "_local_scalar_dense", "tolist"
_SIZES = {"depth": DEPTH, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32, "patch_size": 4}
TOWERS = {
    "qwen2_5_vl": (hf.Qwen2_5_VLConfig, {"hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (hf.Qwen3VLConfig, {"hidden_size": 48, "deepstack_visual_indexes": [0]}),  # its heads need padding
    "qwen3_5": (hf.Qwen3_5Config, {"hidden_size": 64}),
    "qwen2_vl": (hf.Qwen2VLConfig, {"hidden_size": 32, "embed_dim": 64}),
    "glm4v": (hf.Glm4vConfig, {"hidden_size": 64, "image_size": 32}),
}


class WithCpuKernels(Operators):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if (name := operator.overloadpacket.__name__) not in KERNELS:
            return super().__torch_dispatch__(operator, types, arguments, options)
        self.calls[name] += 1
        given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | options
        is_flash = name == KERNELS[0]
        bounds, longest = (given[n] for n in (("cum_seq_q", "max_q") if is_flash else ("cu_seqlens_q", "max_seqlen_q")))
        q, k, v = (each if is_flash else each.squeeze(0) for each in arguments[:3])
        assert q.ndim == 3 and q.shape[-1] % 8 == 0 and bounds.dtype == torch.int32 and longest == bounds.diff().max()
        assert not given.get("is_causal") and not given.get("custom_mask_type")
        parts = [[each[start:end].transpose(0, 1) for each in (q, k, v)] for start, end in pairwise(bounds.numpy())]
        out = torch.cat([scaled_dot_product_attention(*part, scale=given["scale"]) for part in parts], 1).transpose(
            0, 1
        )
        return (out, *[q] * 4) if is_flash else (out[None], q, q, q, longest, longest)


def tower_and_inputs(name, device="cpu", dtype=torch.float32):
    config_class, sizes = TOWERS[name]
    torch.manual_seed(0)
    config = config_class(vision_config=_SIZES | sizes | {"initializer_range": 0.1}).vision_config
    with torch.device("meta"):
        kind = type(
            hf.AutoModel.from_config(config_class(text_config={"num_hidden_layers": 1}, vision_config=config)).visual
        )
    tower, grids = kind._from_config(config).requires_grad_(False).eval(), torch.tensor(GRIDS)
    patches = torch.randn(int(grids.prod(1).sum()), 3 * config.temporal_patch_size * config.patch_size**2)
    return tower.to(device, dtype), {"hidden_states": patches.to(device, dtype), "grid_thw": grids.to(device)}


def run_counting(tower, inputs, monkeypatch):
    """The rows, and what was called inside the layers."""
    operators, tolist = WithCpuKernels(), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: operators.calls.update(["tolist"]) or tolist(tensor))
    in_layers = []
    first = tower.blocks[0].register_forward_pre_hook(lambda *_: operators.calls.clear())
    last = tower.blocks[-1].register_forward_hook(lambda *_: in_layers.append(operators.calls.copy()))
    with first, last, operators:
        rows = tower(**inputs, return_dict=True).pooler_output
    monkeypatch.undo()
    return rows, in_layers[0]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", TOWERS)
def test_a_layer_attends_in_one_call_and_never_waits(name, kernel, monkeypatch):
    tower, inputs = tower_and_inputs(name)
    expected, looped = run_counting(tower, inputs, monkeypatch)
    use_packed_attention(tower, has_flash=kernel == KERNELS[0])
    rows, packed = run_counting(tower, inputs, monkeypatch)
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=1e-4)
    assert sum(looped[wait] for wait in WAITS) >= DEPTH and not any(packed[wait] for wait in WAITS)
    assert {name: count for name, count in packed.items() if "attention" in name} == {kernel: DEPTH}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_lean_tower_gives_what_the_plain_one_gives(name, dtype, device, monkeypatch):
    monkeypatch.setattr("common.models.lean_vision._LEAST_PART_ROWS", 50)
    tower, inputs = tower_and_inputs(name, device, dtype)
    expected = tower(**inputs, return_dict=True).pooler_output.float()
    pack_attention(tower, tower.device, dtype)
    rows = LeanVision(tower)(**inputs, return_dict=True).pooler_output.float()
    assert (rows - expected).norm() / expected.norm() < (1e-4 if dtype is torch.float32 else 3e-2)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TOWERS)
def test_the_gpus_kernels_give_what_the_loop_gives(name, dtype):
    tower, inputs = tower_and_inputs(name, "cuda", dtype)
    expected = tower(**inputs, return_dict=True).pooler_output.float()
    pack_attention(tower, torch.device("cuda"), dtype)
    rows = tower(**inputs, return_dict=True).pooler_output.float()
    assert (rows - expected).norm() / expected.norm() < (1e-4 if dtype is torch.float32 else 3e-2)
