"""Random choices, as scores whose largest is the token drawn.

Gumbel noise takes the place of one draw against the running sum. Rounding differences between nodes then change the
token only when the two best scores all but tie.
"""

import torch

from common.device.copies import upload_integers
from common.device.sizing import SORTED_LOGITS
from common.engine.sampling.sampler import RowsToSample, columns

_NUCLEUS_GUESS = 1024


def draw(logits: torch.Tensor, due: RowsToSample, uses_triton: bool) -> None:
    params, numbers, vocabulary = [sampler.params for sampler, _ in due], columns(due, logits.device), logits.shape[1]
    logits /= numbers.temperature
    if any(p.min_p for p in params):
        logits.masked_fill_(logits < logits.amax(1, keepdim=True) + numbers.min_p.log(), -torch.inf)
    kept = [p.top_k if 0 < p.top_k < vocabulary else vocabulary if p.top_p < 1 else 0 for p in params]
    if any(kept):
        step = max(1, SORTED_LOGITS // max(kept))
        for rows in (slice(first, first + step) for first in range(0, len(kept), step)):
            if any(kept[rows]):
                floors = _floors(logits[rows], numbers.top_k[rows], numbers.top_p[rows], set(kept[rows]))
                logits[rows].masked_fill_(logits[rows] < floors, -torch.inf)
    if uses_triton:
        from common.kernels.triton.noise import add_gumbel_noise

        seeds = [sampler.stream_seed for sampler, _ in due]
        steps = [len(tokens) - sampler.prompt_tokens for sampler, tokens in due]
        add_gumbel_noise(logits, upload_integers(seeds + steps, logits.device))
        return
    noise, generator = torch.empty_like(logits), torch.Generator(logits.device)
    for row, (sampler, tokens) in zip(noise, due, strict=True):
        row.uniform_(generator=generator.manual_seed(sampler.step_seed(tokens)))
    logits.sub_(noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_())


def _floors(logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, kept: set[int]) -> torch.Tensor:
    """For each row, the lowest logit that both `top_k` and then `top_p` keep. No row keeps more than one of `kept`."""
    vocabulary = logits.shape[1]
    top_k = top_k.long().masked_fill_(top_k == 0, vocabulary).clamp_(max=vocabulary)
    widths = [max(kept)]
    if logits.is_cpu:  # sorting them all is seldom needed, and only a CPU can find that out without waiting
        widths.insert(0, min(widths[0], max(_NUCLEUS_GUESS, *(count % vocabulary for count in kept))))
    for width in widths:
        best = (logits.topk(width) if width < vocabulary else logits.sort(descending=True)).values
        kth = best.gather(1, top_k.clamp(max=width) - 1).masked_fill_(top_k > width, -torch.inf)
        total = logits.masked_fill(logits < kth, -torch.inf).logsumexp(1, keepdim=True)
        mass = (best - total).exp_().cumsum(1)
        if width == widths[-1] or ((mass[:, -1:] >= top_p) | (top_k <= width) | (top_p == 1)).all():
            break
    nucleus = best.gather(1, (mass < top_p).sum(1, keepdim=True).clamp_(max=width - 1))
    return torch.where(top_p < 1, torch.maximum(nucleus, kth), kth)
