"""Times the tower, prefill and decode in one process and as a cluster serves them, beside this host's floor.

A floor is the work's FLOP at the best rate of one large product, or its bytes at the best rate of reading, whichever
takes longer. The other figures are medians. A round measures them all, so that noise hits them alike.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from statistics import median

import torch
from served import served_seconds
from startup import MODEL, serving, triptych
from torch.nn import functional as F

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute, prepare_compute_thread
from common.engine.sampling.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.span import Span
from common.models.family import family_of
from common.models.features import as_features
from common.models.weight_cache import cached_weights
from common.models.weights import Weights
from common.scheduling.blocks import blocks_for
from common.scheduling.sampling_params import LogitBias, SamplingParams
from encode_node.settings import EncodeSettings
from triptych.bench.inputs import Inputs

_ROWS, _INPUTS, _OUTPUTS = 1024, 768, 3072
_READ_BYTES = 512 << 20
_CHUNK_TOKENS, _DECODE_CONTEXT = 256, 120


def load(quantization=None):
    """The checkpoint, tower and engine, as nodes with default settings have them."""
    prepare_compute_thread(None, 0)
    common = {"model": MODEL, "device": "cpu", "dtype": "bfloat16", "quantization": quantization}
    settings = KvSettings(kv_cache_size=256 << 20, **common)
    checkpoint = fetch_checkpoint(settings, weights=True)
    compute, weights = Compute.choose(settings, checkpoint), Weights(checkpoint, settings.load_format)
    with cached_weights("towers", checkpoint, weights, towers := Compute.choose(EncodeSettings(**common), checkpoint)):
        tower = family_of(checkpoint).tower(checkpoint, weights, towers)
    return checkpoint, tower, ModelRunner(checkpoint, weights, compute, settings)


def products(kernels):
    x, weight = torch.randn(_ROWS, _INPUTS), torch.randn(_OUTPUTS, _INPUTS)
    runs = {"torch float32": partial(F.linear, x, weight)}
    runs["torch bfloat16"] = partial(F.linear, x.bfloat16(), weight.bfloat16())
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), _ROWS)
        runs["oneDNN, packed"] = partial(torch.ops.mkldnn._linear_pointwise, x.bfloat16(), packed, None, "none", [], "")
    if kernels:
        runs["our kernel"] = partial(kernels.linear, kernels.pack(weight, None), x)
    return runs


def reads(kernels):
    """A sum does not prefetch, so on some hosts one row times a huge layer reads faster."""
    weight = torch.ones(_READ_BYTES // 2 // _INPUTS, _INPUTS, dtype=torch.bfloat16)
    runs = {"sum": weight.view(torch.float32).sum}
    if kernels:
        runs["one row"] = partial(kernels.linear, kernels.pack(weight, None), torch.ones(1, _INPUTS))
    return runs


def tile(checkpoint, tower):
    """Like each workload: what to run, its FLOP, and the bytes of weights that it reads."""
    vision, text = checkpoint.config.vision_config, checkpoint.config.text_config
    tokens, hidden = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    layers = vision.num_hidden_layers * hidden * (4 * hidden + 2 * vision.intermediate_size)
    weights = layers + hidden * (3 * vision.patch_size**2 + text.hidden_size)
    pixels = torch.randint(256, (3, vision.image_size, vision.image_size), dtype=torch.uint8)
    flop = 2 * tokens * weights + 4 * vision.num_hidden_layers * tokens**2 * hidden
    return partial(tower, [as_features(pixels)]), flop, 2 * weights


def steps(checkpoint, engine, sequences, start, end):
    shape, count = engine.shape, blocks_for(end)
    bias = dict.fromkeys(checkpoint.processor.tokenizer.added_tokens_decoder, -100.0)
    sampler = Sampler(SamplingParams(1, temperature=0, logit_bias=LogitBias.of(bias)), 1)
    tokens = torch.randint(1000, (end,)).tolist()
    tables = [list(range(n * count, (n + 1) * count)) for n in range(sequences)]

    def run(first=start):
        for at in range(first, end, _CHUNK_TOKENS):
            to = min(end, at + _CHUNK_TOKENS)
            engine.step([Span(tokens, at, to, table, sampler if to == end else None) for table in tables])

    run(0)
    q, kv, head = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim, shape.hidden * shape.vocabulary
    layers = shape.layers * shape.hidden * (2 * q + 2 * kv + 3 * shape.config.intermediate_size)
    flop = 2 * (layers * (end - start) + head) + 4 * shape.layers * q * sum(range(start + 1, end + 1))
    return run, sequences * flop, 2 * (layers + head + sequences * shape.layers * 2 * kv * end)


def seconds_of(run):
    times_s, until_s = [], time.perf_counter() + 0.5
    while (started_s := time.perf_counter()) < until_s:
        run()
        times_s.append(time.perf_counter() - started_s)
    return times_s


def measure(rounds):
    """Prints the figures, and returns the floors in seconds."""
    checkpoint, tower, engine = load()
    work = {
        "one tile": tile(checkpoint, tower),
        "prefill, 874 tokens": steps(checkpoint, engine, 1, 0, 874),
        "prefill, 60 tokens": steps(checkpoint, engine, 1, 0, 60),
        "decode, 1 stream": steps(checkpoint, engine, 1, _DECODE_CONTEXT, _DECODE_CONTEXT + 1),
        "decode, 16 streams": steps(checkpoint, engine, 16, _DECODE_CONTEXT, _DECODE_CONTEXT + 1),
    }
    candidates, readers = products(engine.compute.kernels), reads(engine.compute.kernels)
    runs = candidates | readers | {name: run for name, (run, _, _) in work.items()}
    alone, served, inputs = defaultdict(list), defaultdict(list), Inputs(seed=0)
    with serving(triptych()) as server:
        for _ in range(rounds):
            for name, run in runs.items():
                alone[name] += seconds_of(run)
            silent_tokens = list(checkpoint.processor.tokenizer.added_tokens_decoder)
            for name, times_s in served_seconds(server.url, inputs, silent_tokens).items():
                served[name] += times_s
    rates = {name: 2 * _ROWS * _INPUTS * _OUTPUTS / min(alone[name]) for name in candidates}
    read_rate = _READ_BYTES / min(min(alone[name]) for name in readers)
    print(f"{engine.compute}, {torch.get_num_threads()} threads")
    for name, rate in rates.items():
        print(f"{name:22}{rate / 1e9:9.0f} GFLOP/s")
    print(f"{'memory read':22}{read_rate / 1e9:9.1f} GB/s")
    floors_s = {name: max(flop / max(rates.values()), size / read_rate) for name, (_, flop, size) in work.items()}
    print("| Work | Floor | In process | Floors | Served | Of that in process |\n|---|---|---|---|---|---|")
    for name, floor_s in floors_s.items():
        alone_s, served_s = median(alone[name]), median(served[name])
        cells = f"{1e3 * alone_s:.1f} ms | {alone_s / floor_s:.2f} | {1e3 * served_s:.1f} ms | {served_s / alone_s:.2f}"
        print(f"| {name} | {1e3 * floor_s:.1f} ms | {cells} |")
    return floors_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    measure(parser.parse_args().rounds)
