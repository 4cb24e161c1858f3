"""Chooses tokens from logits.

A choice depends only on its parameters and the tokens so far, so any node can resume a request. On a GPU, nothing
here waits for the device.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray

from common.device.copies import upload
from common.engine.grammar import Constraint, GrammarKey, Grammars
from common.scheduling.sampling_params import Logprobs, SamplingParams, TimestampRules

_NUCLEUS_GUESS = 1024
_BANNED = -1e9  # finite, so that an answer goes on when a grammar allows only banned tokens

_Entries = tuple[NDArray[np.int64], NDArray[np.float32]]
"""Tokens, and a value for each."""


@dataclass(frozen=True)
class Sampler:
    params: SamplingParams
    prompt_tokens: int
    constraint: Constraint | None = None
    _dense_bias: dict[torch.device, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, params: SamplingParams, prompt_tokens: int, grammars: Grammars, salt: bytes) -> "Sampler":
        return cls(params, prompt_tokens, grammars.constraint(GrammarKey.of(params, salt)))

    def shifts(self, tokens: list[int]) -> _Entries:
        """What is added to the logits of single tokens. A token may come twice."""
        params, has_counts = self.params, self.params.presence_penalty or self.params.frequency_penalty
        is_early = len(tokens) - self.prompt_tokens < params.min_tokens
        if not (is_early or has_counts or params.bad_words):
            return self._sparse_bias
        shifts: dict[int, float] = {}
        if has_counts:
            for token, count in Counter(tokens[self.prompt_tokens :]).items():
                shifts[token] = -params.presence_penalty - count * params.frequency_penalty
        if is_early:
            shifts |= dict.fromkeys(params.banned_early_tokens, _BANNED)
        for length, endings in self._bad_endings.items():
            if len(tokens) - length >= self.prompt_tokens:
                shifts |= dict.fromkeys(endings.get(tuple(tokens[len(tokens) - length :]), ()), _BANNED)
        (biased, bias), (shifted, values) = self._sparse_bias, _entries(shifts)
        return np.concatenate([biased, shifted]), np.concatenate([bias, values])

    def dense_bias(self, device: torch.device) -> torch.Tensor | None:
        bias = self.params.logit_bias
        if bias and not bias.tokens and device not in self._dense_bias:
            self._dense_bias[device] = upload(torch.frombuffer(bytearray(bias.values), dtype=torch.float32), device)
        return self._dense_bias.get(device)

    @cached_property
    def _sparse_bias(self) -> _Entries:
        bias = self.params.logit_bias
        if bias is None or not bias.tokens:
            return _entries({})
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

    def seed(self, tokens: list[int]) -> int:
        return int.from_bytes(blake3(f"{self.params.seed}:{len(tokens) - self.prompt_tokens}".encode()).digest(8))


RowsToSample = Sequence[tuple[Sampler, list[int]]]


def score(logits: torch.Tensor, due: RowsToSample) -> None:
    """Turn contiguous float32 logits, in place, into scores whose largest in each row marks its next token."""
    _penalize_repeats(logits, due)
    places, shifts = _sparse({row: sampler.shifts(tokens) for row, (sampler, tokens) in enumerate(due)}, logits)
    if len(places):
        logits.view(-1).index_add_(0, places, shifts)
    for number, (sampler, tokens) in enumerate(due):
        if (bias := sampler.dense_bias(logits.device)) is not None:
            logits[number, : len(bias)] += bias
        if sampler.constraint:
            row, mask = logits[number], bytearray(sampler.constraint.allowed(tokens[sampler.prompt_tokens :]))
            row.masked_fill_(upload(torch.frombuffer(mask, dtype=torch.uint8)[: len(row)], row.device) == 0, -torch.inf)
        if sampler.params.allowed_tokens:
            row, allowed = logits[number], upload(sampler.allowed_tokens, logits.device)
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
        if sampler.params.timestamps:
            _follow_timestamp_rules(logits[number], sampler.params.timestamps, tokens[sampler.prompt_tokens :])
    drawn = [row for row, (sampler, _) in enumerate(due) if not sampler.params.is_greedy]
    if len(drawn) == len(due):
        _draw(logits, due)
    elif drawn:
        rows = _on(logits, drawn, torch.long)
        logits[rows] = _draw(logits[rows], [due[row] for row in drawn])


class LogprobReader:
    """The log probabilities of those rows whose requests asked for them. Take them before `score`."""

    def __init__(self, logits: torch.Tensor, samplers: list[Sampler]) -> None:
        self._counts = {row: s.params.logprobs for row, s in enumerate(samplers) if s.params.logprobs is not None}
        if self._counts:
            self._values = logits[_on(logits, list(self._counts), torch.long)].log_softmax(1)

    def read(self, chosen: list[int]) -> dict[int, Logprobs]:
        if not self._counts:
            return {}
        values = self._values
        own = values.gather(1, _on(values, [max(0, chosen[row]) for row in self._counts], torch.long)[:, None])
        best = values.topk(min(values.shape[1], max(self._counts.values())))
        rows = zip(self._counts.items(), own[:, 0].tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
        return {
            row: Logprobs(mine, list(zip(ids, odds, strict=True))[:count]) for (row, count), mine, ids, odds in rows
        }


def _penalize_repeats(logits: torch.Tensor, due: RowsToSample) -> None:
    penalties = enumerate((sampler.params.repetition_penalty, tokens) for sampler, tokens in due)
    if rows := {row: _entries(dict.fromkeys(tokens, factor)) for row, (factor, tokens) in penalties if factor != 1}:
        places, factors = _sparse(rows, logits)
        old = logits.view(-1)[places]
        logits.view(-1)[places] = torch.where(old > 0, old / factors, old * factors)


def _follow_timestamp_rules(row: torch.Tensor, rules: TimestampRules, output: list[int]) -> None:
    untimed, timestamps = row[: rules.zero], row[rules.zero :]
    if not output:
        untimed.fill_(-torch.inf)
        row[rules.latest_start + 1 :].fill_(-torch.inf)
        return
    latest = max(output)  # the last timestamp
    if output[-1] < rules.zero:  # a segment has some length
        row[rules.zero : latest + 1].fill_(-torch.inf)
    elif len(output) > 1 and output[-2] < rules.zero:  # one has ended, and the next may begin at that very time
        row[: rules.end_of_text].fill_(-torch.inf)
        row[rules.zero : latest].fill_(-torch.inf)
    else:  # one has begun
        timestamps.fill_(-torch.inf)
    # Many timestamps share the odds that a segment ends here, so they compete with the best word as one.
    untimed.masked_fill_(timestamps.logsumexp(0) > untimed.amax(), -torch.inf)


def _draw(logits: torch.Tensor, due: RowsToSample) -> torch.Tensor:
    params, vocabulary = [sampler.params for sampler, _ in due], logits.shape[1]
    logits /= _on(logits, [p.temperature for p in params])[:, None]
    if any(p.min_p for p in params):
        least = logits.amax(1, keepdim=True) + _on(logits, [p.min_p for p in params]).log_()[:, None]
        logits.masked_fill_(logits < least, -torch.inf)
    if cut := [row for row, p in enumerate(params) if p.top_p < 1 or 0 < p.top_k < vocabulary]:
        rows, floors = _on(logits, cut, torch.long), logits.new_full((len(logits), 1), -torch.inf)
        floors[rows] = _floors(logits[rows], [params[row] for row in cut])
        logits.masked_fill_(logits < floors, -torch.inf)
    # Gumbel noise rather than one draw against the running sum: rounding differences between nodes
    # then change the token only when the two best scores all but tie.
    noise, generator = torch.empty_like(logits), torch.Generator(logits.device)
    for row, (sampler, tokens) in zip(noise, due, strict=True):
        row.uniform_(generator=generator.manual_seed(sampler.seed(tokens)))
    return logits.sub_(noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_())


def _floors(logits: torch.Tensor, params: list[SamplingParams]) -> torch.Tensor:
    """For each row, the lowest logit that both `top_k` and then `top_p` keep."""
    vocabulary = logits.shape[1]
    counts = [p.top_k if 0 < p.top_k < vocabulary else vocabulary for p in params]
    top_k, top_p = _on(logits, counts, torch.long)[:, None], _on(logits, [p.top_p for p in params])[:, None]
    widths = [max(counts)]
    if logits.is_cpu:  # sorting them all is seldom needed, and only a CPU can find that out without waiting
        widths.insert(0, min(widths[0], max(_NUCLEUS_GUESS, *(count % vocabulary for count in counts))))
    for width in widths:
        best = logits.topk(width).values
        kth = best.gather(1, top_k.clamp(max=width) - 1).masked_fill_(top_k > width, -torch.inf)
        total = logits.masked_fill(logits < kth, -torch.inf).logsumexp(1, keepdim=True)
        mass = (best - total).exp_().cumsum(1)
        if width == widths[-1] or ((mass[:, -1:] >= top_p) | (top_k <= width)).all():
            break
    nucleus = best.gather(1, (mass < top_p).sum(1, keepdim=True).clamp_(max=width - 1))
    return torch.where(top_p < 1, torch.maximum(nucleus, kth), kth)


def _entries(values: dict[int, float]) -> _Entries:
    return np.fromiter(values, np.int64, len(values)), np.fromiter(values.values(), np.float32, len(values))


def _sparse(rows: dict[int, _Entries], logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Places in the flattened logits, and their values."""
    places = [tokens + row * logits.shape[1] for row, (tokens, _) in rows.items() if len(tokens)]
    if not places:
        return logits[:0], logits[:0]
    flat, values = np.concatenate(places), np.concatenate([values for _, values in rows.values()])
    return upload(torch.from_numpy(flat), logits.device), upload(torch.from_numpy(values), logits.device)


def _on(like: torch.Tensor, values: Sequence[float], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return upload(torch.tensor(values, dtype=dtype), like.device)
