"""The runner of prefill and decode nodes: spans in, tokens out."""

import math
from collections.abc import Callable

import torch

from common.engine.blocks import BLOCK_TOKENS
from common.engine.compute import Compute
from common.engine.dense_model import DenseModel
from common.engine.kv_pool import KvPool, block_bytes
from common.engine.shape import DecoderShape
from common.engine.span import Span
from common.engine.whisper_model import WhisperModel, WhisperShape
from common.errors import StartupError
from common.models.checkpoint import Checkpoint
from common.models.weights import Weights
from common.node.protocol import Generation
from common.node.resources import usable_memory_bytes

_DEFAULT_MEMORY_SHARE = 0.125


class Engine:
    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, compute: Compute, kv_bytes: int | None, *, shared: bool
    ) -> None:
        self.shape = shape = WhisperShape(checkpoint) if checkpoint.transcribes else DecoderShape(checkpoint)
        self.compute = compute
        self.blocks = (kv_bytes or _default_kv_bytes(compute.device)) // block_bytes(shape, compute)
        if self.blocks < 2:
            raise StartupError(f"--kv-cache-size must be at least {2 * block_bytes(shape, compute)} bytes")
        self.max_tokens = min(shape.context, self.blocks * BLOCK_TOKENS)
        try:
            self.kv = KvPool(self.blocks, shape, compute, shared)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot allocate the KV pool; lower --kv-cache-size: {error}") from error
        self._model: Callable[[list[Span]], torch.Tensor] = (
            WhisperModel(shape, weights, self.kv.tensor, compute)
            if isinstance(shape, WhisperShape)
            else DenseModel(shape, weights, self.kv.tensor, compute)
        )

    def check(self, work: Generation) -> None:
        """Refuse at the door what would otherwise fail a whole batch."""
        if max([*work.token_ids, *work.sampling.named_tokens]) >= self.shape.vocabulary:
            raise ValueError(f"a token id is outside the vocabulary of {self.shape.vocabulary}")
        total = work.prompt_tokens + work.sampling.max_tokens
        if total > self.max_tokens:
            raise ValueError(f"{total} tokens do not fit the {self.max_tokens} that this node can hold")
        if not work.prompt_tokens <= len(work.token_ids) < total:
            raise ValueError("the attempt has no token left to generate")

    def logits(self, spans: list[Span]) -> torch.Tensor:
        """Run the spans. Returns one row for each that has a sampler."""
        return self._model(spans)

    def step(self, spans: list[Span]) -> list[int | None]:
        """The next token of each span that has a sampler, or None where its logits are not finite."""
        scores = self.logits(spans)
        due = [(span.sampler, span.tokens) for span in spans if span.sampler]
        for row, (sampler, tokens) in zip(scores, due, strict=True):
            sampler.scores(row, tokens)
        best, chosen = scores.max(dim=1)
        return [t if math.isfinite(b) else None for b, t in zip(best.tolist(), chosen.tolist(), strict=True)]


def _default_kv_bytes(device: torch.device) -> int:
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else usable_memory_bytes()
    return int(total * _DEFAULT_MEMORY_SHARE)
