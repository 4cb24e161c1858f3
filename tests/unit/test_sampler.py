import random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from common.engine.sampling.sampler import Sampler
from common.engine.sampling.scorer import Scorer, selected
from common.scheduling.sampling_params import LogitBias, SamplingParams

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
MIXED = [
    {"temperature": 0},
    {"seed": 1},
    {"top_k": 7, "temperature": 0.3},
    {"top_k": 2000, "top_p": 0.99},
    {"top_p": 0.2, "logit_bias": LogitBias.of({9: 3})},
    {"top_p": 0.95, "repetition_penalty": 1.5},
    {"min_p": 0.1, "bad_words": ((6, 6, 9),), "min_tokens": 3, "banned_early_tokens": (1,)},
    {"top_k": 10**12, "presence_penalty": 1},
    {"temperature": 0, "frequency_penalty": 1, "allowed_tokens": (6, 7)},
]


def scores(logits, tokens=(0,), **params):
    row = logits.clone()
    Scorer().score(row[None], [(Sampler(SamplingParams(1, **params), 1), list(tokens))])
    return row


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, torch.tensor([0, 0.4, 0, 0.3, 0])),
        ({"top_p": 0.8}, torch.tensor([0, 0.4, 0, 0.3, 0.15])),
        ({"top_k": 3, "top_p": 0.8}, torch.tensor([0, 0.4, 0, 0.3, 0])),
        ({"min_p": 0.3}, torch.tensor([0, 0.4, 0, 0.3, 0.15])),
        ({"min_p": 0.3, "temperature": 0.5}, torch.tensor([0, 0.16, 0, 0.09, 0])),
        ({"min_p": 0.3, "top_p": 0.8}, torch.tensor([0, 0.4, 0, 0.3, 0])),
        ({"top_p": 0.0}, torch.tensor([0, 1.0, 0, 0, 0])),
    ],
)
def test_draws_follow_the_distribution(params, weights):
    rows = PROBABILITIES.log().repeat(3000, 1)
    Scorer().score(rows, [(Sampler(SamplingParams(1, seed=seed, **params), 1), [0]) for seed in range(len(rows))])
    draws = rows.argmax(1)
    shares = draws.bincount(minlength=5) / len(draws)
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.03, rtol=0)
    assert torch.equal(shares > 0, weights > 0)


def test_a_wide_nucleus_is_exact():
    logits = -torch.arange(5000) / 4000
    expected = (logits.softmax(0).cumsum(0) < 0.9).sum() + 1
    assert scores(logits, top_p=0.9).isfinite().sum() == expected


def test_a_row_scores_the_same_in_any_batch():
    logits = torch.randn(len(MIXED), 3000, generator=torch.Generator().manual_seed(0))
    together = logits.clone()
    Scorer().score(together, [(Sampler(SamplingParams(1, **params), 1), [5, 6, 6]) for params in MIXED])
    assert torch.equal(
        together, torch.stack([scores(row, [5, 6, 6], **p) for row, p in zip(logits, MIXED, strict=True)])
    )


def test_noise_depends_on_the_seed_and_the_index_alone():
    flat = torch.zeros(100)
    assert torch.equal(scores(flat, [1, 2], seed=1), scores(flat, [3, 4], seed=1))
    assert not torch.equal(scores(flat, [1, 2], seed=1), scores(flat, [1, 2, 3], seed=1))
    assert not torch.equal(scores(flat, [1, 2], seed=1), scores(flat, [1, 2], seed=2))


def test_penalties_count_the_output_and_repetition_also_the_prompt():
    logits, tokens = torch.tensor([2.0, -2.0, 2.0, 2.0]), [0, 1, 1, 2]
    additive = scores(
        logits, tokens, temperature=0, presence_penalty=0.5, frequency_penalty=1, logit_bias=LogitBias.of({3: 4})
    )
    assert additive.tolist() == [2, -4.5, 0.5, 6]
    assert scores(logits, tokens, temperature=0, repetition_penalty=2).tolist() == [1, -4, 1, 2]


def test_penalties_that_are_kept_between_steps_equal_those_counted_afresh():
    """Sequences join, sit steps out, lose their slots, and have drafts that are taken back."""
    numbers, scorer, vocabulary = random.Random(0), Scorer(), 50

    def tokens(most):
        return numbers.choices(range(vocabulary), k=numbers.randint(0, most))

    def sequence():
        prompt = [0, *tokens(30)]
        penalties = {"repetition_penalty": numbers.choice([1, 0.7, 1.3]), "presence_penalty": numbers.choice([0, 1.5])}
        params = SamplingParams(1, temperature=0, frequency_penalty=numbers.choice([0, -0.25]), **penalties)
        return Sampler(params, len(prompt)), prompt + tokens(5)

    sequences = [sequence() for _ in range(60)]
    for step in range(100):
        batch = numbers.choices(sequences, k=numbers.randint(1, 5 + step // 2))
        drafts = [tokens(2 * (step % 2)) for _ in batch]
        due = [(sampler, own + draft) for (sampler, own), draft in zip(batch, drafts, strict=True)]
        logits = torch.randn(len(due), vocabulary)
        expected = logits.clone()
        for row, (sampler, own) in zip(expected, due, strict=True):
            params, counts = sampler.params, torch.tensor(own[sampler.prompt_tokens :]).long().bincount(None, 50)
            row[:] = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(torch.tensor([own]), row[None])
            row -= params.presence_penalty * (counts > 0) + params.frequency_penalty * counts
        scorer.score(logits, due, list(map(len, drafts)) if step % 2 else ())
        torch.testing.assert_close(logits, expected)
        for _, own in batch:
            own += tokens(2)


def test_a_placeholder_beyond_the_vocabulary_is_not_penalized():
    logits, sampler = torch.ones(1, 3), Sampler(SamplingParams(1, temperature=0, repetition_penalty=2), 2)
    Scorer().score(logits, [(sampler, [1, 3])])
    assert logits.tolist() == [[1, 0.5, 1]]


def test_logits_that_keep_their_padding_are_scored():
    padded, params = torch.zeros(2, 4), SamplingParams(1, temperature=0, logit_bias=LogitBias.of({1: 2}))
    with selected(padded[:, :3], [0, 1]) as part:
        Scorer().score(part, [(Sampler(params, 1), [0])] * 2)
    assert padded.tolist() == [[0, 2, 0, 0]] * 2


def test_a_batch_that_is_sorted_in_parts_scores_the_same(monkeypatch):
    due = [(Sampler(SamplingParams(1, **params), 1), [0]) for params in MIXED]
    whole = torch.randn(len(due), 3000)
    in_parts = whole.clone()
    Scorer().score(whole, due)
    monkeypatch.setattr("common.engine.sampling.draws.SORTED_LOGITS", 2 * 3000)
    Scorer().score(in_parts, due)
    assert torch.equal(in_parts, whole)


def banned(tokens, **params):
    return (scores(torch.zeros(6), tokens, temperature=0, **params) < 0).nonzero()[:, 0].tolist()


def test_bad_words_are_looked_for_in_the_output_alone():
    words = {"bad_words": ((5,), (0, 1), (0, 2), (3, 0, 4))}
    assert banned([0], **words) == [5]
    assert banned([3, 0], **words) == [1, 2, 5]
    assert banned([0, 3, 0], **words) == [1, 2, 4, 5]


def test_early_tokens_are_banned_until_the_output_is_long_enough_unless_no_other_is_allowed():
    early = {"min_tokens": 2, "banned_early_tokens": (4,)}
    assert [banned([0] * length, **early) for length in (1, 2, 3)] == [[4], [4], []]
    assert scores(torch.zeros(6), allowed_tokens=(4,), **early).isfinite().nonzero().tolist() == [[4]]
