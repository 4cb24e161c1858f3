"""Chooses a token from logits.

The choice depends only on the parameters and the tokens so far, so any node can resume a request.
"""

from collections import Counter

import torch
from blake3 import blake3

from common.engine.sampling_params import SamplingParams

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 1024


class Sampler:
    def __init__(self, params: SamplingParams, prompt_tokens: int) -> None:
        self._params = params
        self._prompt_tokens = prompt_tokens
        self._bias: tuple[torch.Tensor, torch.Tensor] | None = None

    def scores(self, logits: torch.Tensor, tokens: list[int]) -> None:
        """Turn one row of float32 logits, in place, into scores whose largest marks the next token."""
        params = self._params
        self._penalize(logits, tokens)
        if params.logit_bias:
            self._bias = self._bias or _sparse(params.logit_bias, logits)
            logits.index_add_(0, *self._bias)
        if params.banned_first_tokens and len(tokens) == self._prompt_tokens:
            logits[list(params.banned_first_tokens)] = -torch.inf
        if allowed := list(params.allowed_tokens):
            kept = logits[allowed]
            logits.fill_(-torch.inf)[allowed] = kept
        if params.temperature < _GREEDY_BELOW:
            return
        logits /= params.temperature
        if 0 < params.top_k < len(logits):
            logits.masked_fill_(logits < logits.topk(params.top_k).values[-1], -torch.inf)
        if params.top_p < 1:
            logits.masked_fill_(logits < _nucleus_floor(logits, params.top_p), -torch.inf)
        # Gumbel noise rather than one draw against the running sum: rounding differences between nodes
        # then change the token only when the two best scores all but tie.
        seed = blake3(f"{params.seed}:{len(tokens) - self._prompt_tokens}".encode()).digest(8)
        generator = torch.Generator(logits.device).manual_seed(int.from_bytes(seed))
        noise = torch.rand(len(logits), generator=generator, device=logits.device)
        logits -= noise.clamp_(min=1e-20).log_().neg_().log_()

    def _penalize(self, logits: torch.Tensor, tokens: list[int]) -> None:
        params = self._params
        if params.repetition_penalty != 1:
            seen = torch.tensor(list(set(tokens)), device=logits.device)
            old = logits[seen]
            logits[seen] = torch.where(old > 0, old / params.repetition_penalty, old * params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            counts = Counter(tokens[self._prompt_tokens :])
            penalties = {t: -params.presence_penalty - n * params.frequency_penalty for t, n in counts.items()}
            logits.index_add_(0, *_sparse(penalties, logits))


def _sparse(values: dict[int, float], like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_tensor(list(values), dtype=torch.long), like.new_tensor(list(values.values()))


def _nucleus_floor(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """The lowest logit in the smallest set of tokens whose probability reaches `top_p`."""
    total = logits.logsumexp(0)
    for count in (min(_NUCLEUS_GUESS, len(logits)), len(logits)):  # sorting them all is seldom needed
        best = logits.topk(count).values
        mass = (best - total).exp().cumsum(0)
        if mass[-1] >= top_p:
            break
    return best[(mass < top_p).sum().clamp(max=count - 1)]
