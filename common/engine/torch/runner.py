"""The part of the torch engine that touches the device: spans in, tokens out."""

import math
import time
from functools import partial

import numpy as np
import torch

from common.config.checkpoint import Checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute
from common.device.copies import finish_work
from common.device.memory import default_pool_bytes
from common.engine.grammar import Grammars
from common.engine.sampler import LogprobReader, Sampler, score
from common.engine.torch.dense_model import DenseModel
from common.engine.torch.graphs import DecodeGraphs
from common.engine.torch.kv_pool import KvPool, block_bytes
from common.engine.torch.shape import TransformerShape
from common.engine.torch.span import Span
from common.engine.torch.whisper_model import WhisperModel
from common.errors import StartupError
from common.models.weights import Weights
from common.models.whisper_shape import WhisperShape
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for
from common.scheduling.sampling_params import Logprobs, SamplingParams
from common.scheduling.step_profile import StepProfiler

_PROMPTS_IN_A_STEP = 64  # as assumed when memory is measured


class ModelRunner:
    """A step has up to `chunk_tokens` of prompts and `max_batch` streams."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        compute: Compute,
        settings: KvSettings,
        *,
        chunk_tokens: int = 0,
        max_batch: int = 0,
        shares_kv: bool = False,
    ) -> None:
        self.shape = shape = WhisperShape(checkpoint) if checkpoint.transcribes else TransformerShape(checkpoint)
        self.compute = compute
        stop_tokens = frozenset() if checkpoint.transcribes else checkpoint.eos_token_ids
        self.grammars = Grammars(checkpoint.folder, shape.vocabulary, stop_tokens)
        self.logprobs: list[Logprobs | None] = []
        """Beside each token of the last step."""
        self._model = (
            WhisperModel(shape, weights, compute)
            if isinstance(shape, WhisperShape)
            else DenseModel(shape, weights, compute)
        )
        self._graphs: DecodeGraphs | None = None
        profile_run = partial(self._profile_run, chunk_tokens, max_batch)
        kv_bytes = settings.kv_cache_size or default_pool_bytes(compute.device, settings.gpu_memory_share, profile_run)
        self.blocks = kv_bytes // block_bytes(shape, compute)
        if self.blocks < 2:
            flag = "--kv-cache-size" if settings.kv_cache_size else "--gpu-memory-share"
            raise StartupError(f"{flag} leaves less than the {2 * block_bytes(shape, compute)} bytes that KV needs")
        self.max_tokens = min(shape.context, self.blocks * BLOCK_TOKENS)
        try:
            self.kv = KvPool(self.blocks + 1, shape, compute, shared=shares_kv)  # and one for padding
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot allocate the KV pool; lower --kv-cache-size: {error}") from error
        if max_batch and compute.uses_triton and isinstance(self._model, DenseModel):
            longest = blocks_for(self.max_tokens)
            self._graphs = DecodeGraphs(self._model, self.kv.tensor, max_batch, longest, shape.vocabulary)
        finish_work(compute.device)

    def logits(self, spans: list[Span]) -> torch.Tensor:
        """Run the spans. Returns one row for each that has a sampler."""
        return self._graphs(spans) if self._graphs and self._graphs.takes(spans) else self._model(spans, self.kv.tensor)

    def step(self, spans: list[Span]) -> list[int | None]:
        """The next token of each span that has a sampler, or None where its logits are not finite."""
        logits = self.logits(spans)
        logprobs = LogprobReader(logits, [span.sampler for span in spans if span.sampler])
        chosen = choose_tokens(logits, spans).tolist()  # the step's first wait for the device
        self.logprobs = list(map(logprobs.read(chosen).get, range(len(chosen))))
        finish_work(self.compute.device)
        return [token if token >= 0 else None for token in chosen]

    def calibrate(self, profiler: StepProfiler, steps: list[tuple[int, int]]) -> None:
        """Time steps of so many sequences with so many tokens each. They write only to the padding block."""
        for count, tokens in (steps[0], *steps):  # the very first is slow
            spans, started_s = self._dummies(count, tokens, self.blocks), time.monotonic()
            self.step(spans)
            profiler.record(sum(span.end - span.start for span in spans), time.monotonic() - started_s)

    def _profile_run(self, chunk_tokens: int, max_batch: int) -> None:
        """A step as large as any, on a pool of one block."""
        prompts = _PROMPTS_IN_A_STEP
        spans = self._dummies(prompts, max(1, math.ceil(chunk_tokens / prompts)), 0) + self._dummies(max_batch, 1, 0)
        choose_tokens(self._model(spans, KvPool(1, self.shape, self.compute, shared=False).tensor), spans)

    def _dummies(self, count: int, tokens: int, block: int) -> list[Span]:
        start = self.shape.text_start if isinstance(self.shape, WhisperShape) else 0
        end = min(self.shape.context, start + tokens)
        sampler = Sampler(SamplingParams(1, top_p=0.9), 1)
        return [Span([0] * end, start, end, [block] * blocks_for(end), sampler)] * count


def choose_tokens(logits: torch.Tensor, spans: list[Span]) -> torch.Tensor:
    """-1 where the logits are not finite."""
    if len(logits):
        score(logits, [(span.sampler, span.tokens) for span in spans if span.sampler])
    if logits.is_cpu:  # NumPy's argmax is vectorised, and torch's is not
        scores = logits.numpy()
        places = scores.argmax(1)
        return torch.from_numpy(np.where(np.isfinite(scores[np.arange(len(scores)), places]), places, -1))
    best, chosen = logits.max(dim=1)
    return chosen.masked_fill_(~best.isfinite(), -1)
