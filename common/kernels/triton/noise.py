"""Gumbel noise for a whole batch in one launch."""

import torch
import triton
import triton.language as tl

_TOKENS = 1024


def add_gumbel_noise(logits: torch.Tensor, seeds_and_steps: torch.Tensor) -> None:
    """Each row's seed, and then each row's step. A token's noise depends on those two and on its id alone."""
    rows, vocabulary = logits.shape
    gumbel[rows, triton.cdiv(vocabulary, _TOKENS)](logits, seeds_and_steps, vocabulary, _TOKENS)


@triton.jit
def gumbel(logits, seeds_and_steps, vocabulary, TOKENS: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    seed, step = tl.load(seeds_and_steps + row), tl.load(seeds_and_steps + tl.num_programs(0) + row)
    uniform = tl.rand(seed, (step << 32) + token)
    uniform = tl.minimum(tl.maximum(uniform, 1e-20), 1 - 2**-24)
    place, exists = logits + row * vocabulary + token, token < vocabulary
    tl.store(place, tl.load(place, mask=exists, other=0.0) - tl.log(-tl.log(uniform)), mask=exists)
