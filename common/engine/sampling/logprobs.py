"""The log probabilities that requests ask for."""

import torch

from common.device.copies import upload_integers
from common.engine.sampling.sampler import RowsToSample
from common.scheduling.sampling_params import Logprobs


class LogprobReader:
    """Make it before the logits are turned into scores."""

    def __init__(self, logits: torch.Tensor, due: RowsToSample) -> None:
        self._counts = {row: s.params.logprobs for row, (s, _) in enumerate(due) if s.params.logprobs is not None}
        if self._counts:
            self._values = logits[upload_integers(list(self._counts), logits.device)].log_softmax(1)

    def read(self, chosen: list[int]) -> list[Logprobs | None]:
        logprobs: list[Logprobs | None] = [None] * len(chosen)
        if not self._counts:
            return logprobs
        values = self._values
        own = values.gather(1, upload_integers([max(0, chosen[row]) for row in self._counts], values.device)[:, None])
        best = values.topk(min(values.shape[1], max(self._counts.values())))
        rows = zip(self._counts.items(), own[:, 0].tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
        for (row, count), mine, ids, odds in rows:
            logprobs[row] = Logprobs(mine, list(zip(ids, odds, strict=True))[:count])
        return logprobs
