"""The part of the torch engine that touches the device: spans in, tokens out."""

import math
import time
from collections.abc import Callable, Collection
from functools import partial

import torch

from common.config.checkpoint import Checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute
from common.device.copies import finish_work
from common.device.memory import ADVICE, host_pool_bytes, measure_room_bytes
from common.device.sizing import NO_EMBEDDINGS, PROMPTS_IN_A_STEP, Pools
from common.engine.grammar import Grammars
from common.engine.sampling.logprobs import LogprobReader
from common.engine.sampling.sampler import COSTLIEST_SAMPLING, RowsToSample, Sampler
from common.engine.sampling.scorer import Scorer
from common.engine.torch.dense_model import DenseModel
from common.engine.torch.graphs import DecodeGraphs
from common.engine.torch.kv_pool import BlockLayout, KvPool, KvShape
from common.engine.torch.module_model import ModuleModel, ModuleShape
from common.engine.torch.shape import TransformerShape
from common.engine.torch.span import Span
from common.engine.torch.whisper_model import WhisperModel
from common.errors import StartupError
from common.models.pretrained import Half, load_half
from common.models.weight_cache import cached_weights
from common.models.weights import Weights
from common.models.whisper_shape import WhisperShape
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for
from common.scheduling.sampling_params import Logprobs, SamplingParams
from common.scheduling.step_profile import StepProfiler

_NOISY_TRIES = 3
_USUAL_SAMPLING = SamplingParams(1, top_p=0.9)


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
        pools: Pools = NO_EMBEDDINGS,
    ) -> None:
        with cached_weights("language model", checkpoint, weights, compute):
            self._model, self.shape = model, shape = _load(checkpoint, weights, compute)
        self.compute = compute
        self._kv_compute = model.kv_compute if isinstance(model, ModuleModel) else compute
        stop_tokens = frozenset() if checkpoint.transcribes else checkpoint.eos_token_ids
        self.grammars = Grammars(checkpoint.folder, shape.vocabulary, stop_tokens)
        self.scorer = Scorer(compute.uses_triton)
        self.logprobs: list[Logprobs | None] = []
        """Beside each token of the last step."""
        self.attends_both_ways = isinstance(model, ModuleModel) and model.attends_both_ways
        self.kv_format: str | None = None
        if isinstance(shape, ModuleShape):
            self._layout = shape.layout
            kernels = " and native kernels" if self._kv_compute.kernels and shape.layout.state_bytes else ""
            self.kv_format = f"with the model's own module{kernels}"  # no node converts the blocks of a state
        else:
            self._layout = BlockLayout([KvShape(shape.layers, shape.kv_heads, shape.head_dim)])
        context = settings.context_within(shape.context)
        self.state_blocks = self._layout.state_blocks(compute.dtype)
        self._graphs: DecodeGraphs | None = None
        block_bytes, for_states = self._layout.block_bytes(compute.dtype), 2 * self.state_blocks  # one is a snapshot
        self.kv_token_bytes = block_bytes / BLOCK_TOKENS
        if settings.kv_cache_size or compute.device.type == "cpu":
            self.blocks = (settings.kv_cache_size or host_pool_bytes()) // block_bytes
        else:
            profile_run = partial(self._profile_run, chunk_tokens, max_batch)
            room_bytes = measure_room_bytes(compute.device, settings.gpu_memory_share, profile_run)
            self.blocks = pools.kv_tokens(room_bytes, block_bytes // BLOCK_TOKENS, context) // BLOCK_TOKENS
        if self.blocks < 2 + for_states:
            lack = f"leaves less than the {(2 + for_states) * block_bytes} bytes that KV needs"
            raise StartupError(
                f"--kv-cache-size {lack}" if settings.kv_cache_size else f"--gpu-memory-share {lack}. {ADVICE}"
            )
        self.max_tokens = min(context, (self.blocks - for_states) * BLOCK_TOKENS)
        if (asked := settings.max_model_len) and asked > self.max_tokens:
            limits = f"the context has {shape.context} tokens, and --kv-cache-size holds {self.blocks * BLOCK_TOKENS}"
            advice = "Lower it, or give a registry's model a max_model_len of its own"
            raise StartupError(f"--max-model-len is {asked}, but {limits}. {advice}")
        try:
            self.kv = KvPool(self.blocks + 1, self._layout, self._kv_compute, shared=shares_kv)  # and one for padding
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot allocate the KV pool; lower --kv-cache-size: {error}") from error
        if max_batch and compute.uses_triton and isinstance(self._model, DenseModel):
            longest = blocks_for(self.max_tokens)
            self._graphs = DecodeGraphs(self._model, self.kv.tensors[0], max_batch, longest, shape.vocabulary)
        finish_work(compute.device)

    def logits(self, spans: list[Span]) -> torch.Tensor:
        """Run the spans. Returns one row for each that has a sampler."""
        return self._graphs(spans) if self._graphs and self._graphs.takes(spans) else self._forward(spans, self.kv)

    def step(self, spans: list[Span]) -> list[int | None]:
        """The next token of each span that has a sampler, or None where its logits are not finite."""
        return self.launch(spans)()

    def launches_at_once(self, spans: Collection[Span]) -> bool:
        """Whether `launch` only queues work on a GPU, and so takes about a millisecond."""
        is_captured = self._graphs is not None and self._graphs.is_captured and self._graphs.takes(spans)
        return is_captured and not [span for span in spans if span.sampler and span.sampler.has_own_steps]

    def launch(self, spans: list[Span]) -> Callable[[], list[int | None]]:
        """`step` as far as its first wait for the device. Returns the rest."""
        logits, due = self.logits(spans), rows_to_sample(spans)
        return partial(self._finish, LogprobReader(logits, due), self.scorer.choose(logits, due))

    def _finish(self, logprobs: LogprobReader, tokens: torch.Tensor) -> list[int | None]:
        chosen = tokens.tolist()
        self.logprobs = logprobs.read(chosen)
        if isinstance(self._model, ModuleModel):
            self._model.commit(self.kv)
        finish_work(self.compute.device)
        return [token if token >= 0 else None for token in chosen]

    def calibrate(self, profiler: StepProfiler, steps: list[tuple[int, int]]) -> None:
        """Time steps of so many sequences with so many tokens each. They write only to the padding block."""
        for number, (count, tokens) in enumerate(steps):
            is_noisy = number == 0 or tokens == 1  # the very first is slow, and noise would hide what a stream adds
            times_s = []
            for _ in range(_NOISY_TRIES if is_noisy else 1):
                spans, started_s = self._dummies(count, tokens, self.blocks, _USUAL_SAMPLING), time.monotonic()
                self.step(spans)
                times_s.append(time.monotonic() - started_s)
            profiler.record(sum(span.end - span.start for span in spans), min(times_s))

    def _profile_run(self, chunk_tokens: int, max_batch: int) -> None:
        """A step as large as any, on a pool of one block."""
        prompts = PROMPTS_IN_A_STEP
        spans = self._dummies(prompts, max(1, math.ceil(chunk_tokens / prompts)), 0, COSTLIEST_SAMPLING)
        spans += self._dummies(max_batch, 1, 0, COSTLIEST_SAMPLING)
        logits = self._forward(spans, KvPool(1, self._layout, self._kv_compute, shared=False))
        self.scorer.choose(logits, rows_to_sample(spans))

    def _forward(self, spans: list[Span], kv: KvPool) -> torch.Tensor:
        return self._model(spans, kv) if isinstance(self._model, ModuleModel) else self._model(spans, kv.tensors[0])

    def _dummies(self, count: int, tokens: int, block: int, sampling: SamplingParams) -> list[Span]:
        start = self.shape.text_start if isinstance(self.shape, WhisperShape) else 0
        start += tokens == 1 and isinstance(self._model, ModuleModel)  # so that they are streams, and run together
        end = min(self.shape.context, start + tokens)
        samplers = [Sampler(sampling, 1) for _ in range(count)]
        blocks, state = [block] * blocks_for(end), [block] * self.state_blocks
        return [Span([0] * end, start, end, blocks, sampler, state_from=state) for sampler in samplers]


def rows_to_sample(spans: list[Span]) -> RowsToSample:
    return [(span.sampler, span.tokens) for span in spans if span.sampler]


def _load(
    checkpoint: Checkpoint, weights: Weights, compute: Compute
) -> tuple[WhisperModel | DenseModel | ModuleModel, WhisperShape | TransformerShape | ModuleShape]:
    if checkpoint.transcribes:
        whisper = WhisperShape(checkpoint)
        return WhisperModel(whisper, weights, compute), whisper
    if checkpoint.architecture.is_tuned:
        dense = TransformerShape(checkpoint)
        return DenseModel(dense, weights, compute), dense
    module = ModuleModel(load_half(checkpoint, weights, compute, Half.LANGUAGE), checkpoint.embedding_width, compute)
    return module, module.shape
