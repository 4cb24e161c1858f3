"""Runs real steps of a published shape on `meta` tensors, and has Triton compile their kernels for a GPU.

Nothing is launched, and a wait for the device would raise. It prints JSON, and needs a process of its own, in which
Triton does not interpret.
"""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from common.device.compute import Compute
from common.engine.sampling.sampler import Sampler
from common.engine.sampling.scorer import Scorer
from common.engine.torch import triton_attention
from common.engine.torch.dense_model import DenseModel
from common.engine.torch.runner import rows_to_sample
from common.engine.torch.shape import TransformerShape
from common.engine.torch.span import Span
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for
from common.scheduling.sampling_params import LogitBias, SamplingParams

_NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), 128),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4), 128),
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3), 64),
}
_SAMPLING = {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5, "repetition_penalty": 1.05}
_FREE = "empty", "new_empty", "lift_fresh"
_counts = Counter()


class _NoWeights:
    def __contains__(self, name):
        return not name.endswith("bias")

    def get(self, name, shape):
        return torch.empty(shape, device="meta")

    def prefix(self, part, name):
        return ""


class _Launches(TorchDispatchMode):
    """The operators on the device, less those that only allocate or make a view."""

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        result = operator(*arguments, **named or {})
        is_on_device = (result[0] if isinstance(result, tuple | list) else result).is_meta
        if is_on_device and not operator.is_view and operator.overloadpacket.__name__ not in _FREE:
            _counts[operator.overloadpacket.__name__] += 1
        return result


def _compile_for(capability):
    """Returns the shared memory of each kernel that gets compiled."""
    target, run, shared = GPUTarget("cuda", capability, 32), JITFunction.run, {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )

    def compile_only(function, *arguments, grid, warmup, **named):
        kernel = run(function, *arguments, grid=grid, warmup=True, **named)
        shared[f"{kernel.name} {kernel.hash[:8]}"] = kernel.metadata.shared
        _counts[kernel.name] += 1

    JITFunction.run = compile_only
    return shared


def _spans(streams, prompt):
    def span(start, end):
        sampler = Sampler(SamplingParams(9, logit_bias=LogitBias.of({3: 1}), **_SAMPLING), 1)
        return Span([0] * end, start, end, [0] * blocks_for(end), sampler)

    return [span(length - 1, length) for length in streams] + [span(0, prompt)] * bool(prompt)


def main(name, capability, dtype):
    model_type, sizes, head_dim = SHAPES[name]
    config = AutoConfig.for_model(model_type, head_dim=head_dim, **dict(zip(_NAMES, sizes, strict=True)))
    shape = TransformerShape(SimpleNamespace(config=config, embedding_width=config.hidden_size))
    shared, compute = _compile_for(capability), Compute(torch.device("meta"), dtype, None, [], uses_triton=True)
    # A GPU has one kernel for it, and `meta` would count the parts.
    torch.nn.functional.rms_norm = lambda x, *_: x.clone()
    triton_attention.work_shares = lambda kv: 4 * 132 // kv.shape[3]  # as on an H100
    model, scorer = DenseModel(shape, _NoWeights(), compute), Scorer(uses_triton=True)
    kv = torch.empty(1, shape.layers, 2, shape.kv_heads, BLOCK_TOKENS, head_dim, dtype=dtype, device="meta")
    steps = []
    for streams, prompt in (([3000], 0), ([3000], 300), ([9] * 7, 1), ([], 17), ([50, 20_000] * 128, 2048)):
        spans = _spans(streams, prompt)
        scorer.choose(torch.empty(len(spans), shape.vocabulary, device="meta"), rows_to_sample(spans))  # they join
        _counts.clear()
        with _Launches():
            logits = model(spans, kv)
            in_model = _counts.total()
            scorer.choose(logits, rows_to_sample(spans))
        steps.append({"model": in_model, "sampling": _counts.total() - in_model, "kernels": len(shared)})
    print(json.dumps({"layers": shape.layers, "steps": steps, "shared_bytes": shared}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), getattr(torch, sys.argv[3]))
