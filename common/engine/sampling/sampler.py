"""One request's rules for choosing tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray

from common.device.copies import upload
from common.engine.grammar import Constraint, GrammarKey, Grammars
from common.scheduling.sampling_params import SamplingParams

_BANNED = -1e9  # finite, so that an answer goes on when a grammar allows only banned tokens
_LARGEST_TOP_K = 1 << 24  # as exact as a float32 gets, and more than any vocabulary

COSTLIEST_SAMPLING = SamplingParams(1, top_p=0.9, repetition_penalty=1.1, presence_penalty=1)
"""For measuring memory."""

_Entries = tuple[NDArray[np.int64], NDArray[np.float32]]
"""Tokens, and a value for each."""


class Columns(NamedTuple):
    """The numbers of a batch's samplers, each as a float32 column on the device."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    repetition_penalty: torch.Tensor
    presence_penalty: torch.Tensor
    frequency_penalty: torch.Tensor


@dataclass(eq=False)
class Sampler:
    """It belongs to one sequence, whose tokens may only grow."""

    params: SamplingParams
    prompt_tokens: int
    constraint: Constraint | None = None
    serial: int = field(default_factory=count().__next__, init=False)

    def __post_init__(self) -> None:
        params = self.params
        self.draws = not params.is_greedy
        self.counts_output = bool(params.presence_penalty or params.frequency_penalty)
        self.has_penalty = self.counts_output or params.repetition_penalty != 1
        self.has_shifts = bool(
            (params.logit_bias and params.logit_bias.tokens) or params.min_tokens or params.bad_words
        )
        has_dense_bias = params.logit_bias and not params.logit_bias.tokens
        self.has_own_steps = bool(has_dense_bias or self.constraint or params.allowed_tokens or params.timestamps)
        numbers = (
            min(_LARGEST_TOP_K, getattr(params, n)) if n == "top_k" else getattr(params, n) for n in Columns._fields
        )
        self.packed_numbers = array("f", numbers).tobytes()
        self.stream_seed = int.from_bytes(blake3(str(params.seed).encode()).digest(8), signed=True)
        self._dense_bias: dict[torch.device, torch.Tensor] = {}

    @classmethod
    def of(cls, params: SamplingParams, prompt_tokens: int, grammars: Grammars, salt: bytes) -> "Sampler":
        return cls(params, prompt_tokens, grammars.constraint(GrammarKey.of(params, salt)))

    def shifts(self, tokens: list[int]) -> _Entries:
        """What is added to the logits of single tokens. A token may come twice."""
        is_early = len(tokens) - self.prompt_tokens < self.params.min_tokens
        if not (is_early or self.params.bad_words):
            return self._sparse_bias
        banned = set(self.params.banned_early_tokens if is_early else ())
        for length, endings in self._bad_endings.items():
            if len(tokens) - length >= self.prompt_tokens:
                banned.update(endings.get(tuple(tokens[len(tokens) - length :]), ()))
        biased, bias = self._sparse_bias
        return np.append(biased, np.fromiter(banned, np.int64)), np.append(
            bias, np.full(len(banned), _BANNED, np.float32)
        )

    def dense_bias(self, device: torch.device) -> torch.Tensor | None:
        bias = self.params.logit_bias
        if bias and not bias.tokens and device not in self._dense_bias:
            self._dense_bias[device] = upload(torch.frombuffer(bytearray(bias.values), dtype=torch.float32), device)
        return self._dense_bias.get(device)

    @cached_property
    def _sparse_bias(self) -> _Entries:
        bias = self.params.logit_bias
        if bias is None or not bias.tokens:
            return np.empty(0, np.int64), np.empty(0, np.float32)
        return np.frombuffer(bias.tokens, np.uint32).astype(np.int64), np.frombuffer(bias.values, np.float32)

    @cached_property
    def _bad_endings(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last tokens of bad words, by the number of tokens before them, and by those."""
        endings: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for word in self.params.bad_words:
            endings.setdefault(len(word) - 1, {}).setdefault(word[:-1], []).append(word[-1])
        return endings

    @cached_property
    def allowed_tokens(self) -> torch.Tensor:
        return torch.tensor(self.params.allowed_tokens, dtype=torch.long)

    def step_seed(self, tokens: list[int]) -> int:
        return int.from_bytes(blake3(f"{self.params.seed}:{len(tokens) - self.prompt_tokens}".encode()).digest(8))


RowsToSample = Sequence[tuple[Sampler, list[int]]]


def columns(due: RowsToSample, device: torch.device) -> Columns:
    packed = bytearray().join([sampler.packed_numbers for sampler, _ in due])
    return Columns(*upload(torch.frombuffer(packed, dtype=torch.float32).view(len(due), -1, 1), device).unbind(1))
