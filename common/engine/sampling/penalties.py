"""Repetition, presence and frequency penalties, at the same cost for each token however long its sequence is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from common.device.copies import upload, upload_integers
from common.engine.sampling.sampler import RowsToSample, Sampler, columns

_IN_PROMPT, _IN_OUTPUT = 1, 2
_GROWTH_SLOTS = 16


@dataclass(slots=True)
class _Tally:
    slot: int
    counted: int
    """So many of the sequence's tokens are in its slot."""


class Penalties:
    """Keeps each sequence's counts on the device, so that a step adds only its new token.

    The table is a cache, as large as the largest batch. A sequence that has lost its slot is counted again.
    """

    def __init__(self) -> None:
        self._table = torch.empty(0, 0, dtype=torch.int32)
        """By slot and token: `_IN_PROMPT` once, and `_IN_OUTPUT` for each time."""
        self._tallies: dict[int, _Tally] = {}

    def apply(self, logits: torch.Tensor, due: RowsToSample, drafts: Sequence[int] = ()) -> None:
        """`drafts` says for each row how many of its last tokens may yet be taken back."""
        try:
            counts = self._counts(logits, due, drafts)
        except BaseException:
            self._tallies.clear()  # the table may lack what they have counted
            raise
        numbers = columns(due, logits.device)
        if any(sampler.params.repetition_penalty != 1 for sampler, _ in due):
            factors = torch.where(counts > 0, numbers.repetition_penalty, 1.0)
            torch.where(logits > 0, logits / factors, logits * factors, out=logits)
        if any(sampler.counts_output for sampler, _ in due):
            times = counts.floor_divide_(_IN_OUTPUT)
            logits.addcmul_(times, numbers.frequency_penalty, value=-1)
            logits.addcmul_(times.clamp_(max=1), numbers.presence_penalty, value=-1)

    def _counts(self, logits: torch.Tensor, due: RowsToSample, drafts: Sequence[int]) -> torch.Tensor:
        tallies = self._tallies
        if newcomers := {sampler: tokens for sampler, tokens in due if sampler.serial not in tallies}:
            self._admit(newcomers, due, logits)
        vocabulary, slots, places = logits.shape[1], [], []
        for (sampler, tokens), unsettled in zip(due, drafts or repeat(0), strict=False):
            tally, settled = tallies[sampler.serial], len(tokens) - unsettled
            while tally.counted < settled:
                places.append(tally.slot * vocabulary + tokens[tally.counted])
                tally.counted += 1
            slots.append(tally.slot)
        _count_output(self._table, places)
        counts = self._table.index_select(0, upload_integers(slots, logits.device))
        if drafts:
            drafted = (tokens[len(tokens) - count :] for (_, tokens), count in zip(due, drafts, strict=True))
            _count_output(counts, [row * vocabulary + token for row, tokens in enumerate(drafted) for token in tokens])
        return counts

    def _admit(self, newcomers: dict[Sampler, list[int]], due: RowsToSample, logits: torch.Tensor) -> None:
        wanted = {sampler.serial for sampler, _ in due}
        if len(wanted) > len(self._table):
            table = logits.new_empty(len(wanted) + -len(wanted) % _GROWTH_SLOTS, logits.shape[1], dtype=torch.int32)
            table[: len(self._table), : self._table.shape[1]] = self._table
            self._table = table
        free = set(range(len(self._table))) - {tally.slot for tally in self._tallies.values()}
        absent = [serial for serial in reversed(self._tallies) if serial not in wanted]
        for sampler, tokens in newcomers.items():
            slot = free.pop() if free else self._tallies.pop(absent.pop()).slot
            ids = np.array(tokens[: sampler.prompt_tokens], np.int64)
            scored = ids[ids < logits.shape[1]]  # a placeholder may have no logit
            prompt = upload(torch.from_numpy(scored), logits.device)
            self._table[slot].zero_().index_fill_(0, prompt, _IN_PROMPT)
            self._tallies[sampler.serial] = _Tally(slot, sampler.prompt_tokens)


def _count_output(table: torch.Tensor, places: list[int]) -> None:
    if places:
        amounts = table.new_full((len(places),), _IN_OUTPUT)
        table.view(-1).index_add_(0, upload_integers(places, table.device), amounts)
