"""Turns a batch's logits into scores, of which the largest in each row marks the next token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from common.device.copies import upload, upload_integers
from common.engine.sampling.draws import draw
from common.engine.sampling.penalties import Penalties
from common.engine.sampling.sampler import RowsToSample, Sampler
from common.scheduling.sampling_params import TimestampRules

T = TypeVar("T")


class Scorer:
    def __init__(self, uses_triton: bool = False) -> None:
        self._uses_triton = uses_triton
        self._penalties = Penalties()

    def score(self, logits: torch.Tensor, due: RowsToSample, drafts: Sequence[int] = ()) -> None:
        """In place, on contiguous float32. `drafts` says for each row how many of its last tokens are guesses."""
        penalized, shifted, with_own_steps, drawn = [], [], [], []
        for row, (sampler, _) in enumerate(due):
            if sampler.has_penalty:
                penalized.append(row)
            if sampler.has_shifts:
                shifted.append(row)
            if sampler.has_own_steps:
                with_own_steps.append(row)
            if sampler.draws:
                drawn.append(row)
        if penalized:
            with selected(logits, penalized) as part:
                self._penalties.apply(part, _picked(due, penalized), drafts and _picked(drafts, penalized))
        if shifted:
            _shift(logits, due, shifted)
        for row in with_own_steps:
            _apply_own_steps(logits[row], *due[row])
        if drawn:
            with selected(logits, drawn) as part:
                draw(part, _picked(due, drawn), self._uses_triton)

    def choose(self, logits: torch.Tensor, due: RowsToSample) -> torch.Tensor:
        """The tokens, or -1 where the logits are not finite."""
        self.score(logits, due)
        if logits.is_cpu:  # NumPy's argmax is vectorised, and torch's is not
            scores = logits.numpy()
            places = scores.argmax(1)
            return torch.from_numpy(np.where(np.isfinite(scores[np.arange(len(scores)), places]), places, -1))
        best, chosen = logits.max(dim=1)
        return chosen.masked_fill_(~best.isfinite(), -1)


@contextmanager
def selected(logits: torch.Tensor, rows: list[int]) -> Iterator[torch.Tensor]:
    """These ascending rows as one contiguous tensor, to be changed in place."""
    if len(rows) == len(logits) and logits.is_contiguous():  # vLLM's float32 logits keep their padding
        yield logits
    else:
        indexes = upload_integers(rows, logits.device)
        yield (part := logits[indexes])
        logits[indexes] = part


def _picked(items: Sequence[T], rows: list[int]) -> Sequence[T]:
    return items if len(rows) == len(items) else [items[row] for row in rows]


def _shift(logits: torch.Tensor, due: RowsToSample, rows: list[int]) -> None:
    shifted, values = zip(*(sampler.shifts(tokens) for sampler, tokens in _picked(due, rows)), strict=True)
    starts = np.repeat(np.array(rows) * logits.shape[1], list(map(len, shifted)))
    places, amounts = torch.from_numpy(starts + np.concatenate(shifted)), torch.from_numpy(np.concatenate(values))
    logits.view(-1).index_add_(0, upload(places, logits.device), upload(amounts, logits.device))


def _apply_own_steps(row: torch.Tensor, sampler: Sampler, tokens: list[int]) -> None:
    if (bias := sampler.dense_bias(row.device)) is not None:
        row[: len(bias)] += bias
    if sampler.constraint:
        mask = bytearray(sampler.constraint.allowed(tokens[sampler.prompt_tokens :]))
        row.masked_fill_(upload(torch.frombuffer(mask, dtype=torch.uint8)[: len(row)], row.device) == 0, -torch.inf)
    if sampler.params.allowed_tokens:
        allowed = upload(sampler.allowed_tokens, row.device)
        kept = row[allowed]
        row.fill_(-torch.inf)[allowed] = kept
    if sampler.params.timestamps:
        _follow_timestamp_rules(row, sampler.params.timestamps, tokens[sampler.prompt_tokens :])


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
