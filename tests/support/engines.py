"""The torch engine in the test's own process."""

from pathlib import Path

import torch

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute
from common.engine.sampling.sampler import Sampler
from common.engine.torch.runner import ModelRunner
from common.engine.torch.span import Span
from common.models.weights import Weights
from common.scheduling.sampling_params import SamplingParams

GREEDY = Sampler(SamplingParams(1, temperature=0), 1)
TOKENS = torch.randint(1001, (70,), generator=torch.Generator().manual_seed(1)).tolist()
BLOCKS = [9, 2, 5, 11, 0]

# This processor's own code path, and those of AVX-512 with bfloat16 and VNNI, AMX and NEON in portable C.
_PAIRED = ["-DLANES=16", "-DPAIRED_DOT=1"]
VARIANTS = {
    "host": [],
    "paired": [*_PAIRED, "-DAMX=0", "-DQUAD_DOT=1"],
    "amx": [*_PAIRED, "-DAMX=1", f"-include{Path(__file__).with_name('soft_tiles.h')}"],
    "narrow": ["-DLANES=4"],
}


def load(folder, native=None, max_batch=0, **fields):
    settings = KvSettings(
        model=str(folder), **{"kv_cache_size": 1 << 21, "dtype": "float32", "device": "cpu", **fields}
    )
    checkpoint = fetch_checkpoint(settings, weights=True)
    compute = Compute(torch.device("cpu"), native.dtype, native, []) if native else Compute.choose(settings, checkpoint)
    return ModelRunner(checkpoint, Weights(checkpoint, settings.load_format), compute, settings, max_batch=max_batch)


def logits_at(engine, ends, others=()):
    spans = [Span(TOKENS, start, end, BLOCKS, GREEDY) for start, end in zip([0, *ends], ends, strict=False)]
    return torch.stack([engine.logits([*others, span])[-1].clone() for span in spans])
