"""Asks a cluster, and judges each token of its answers by the reference's logits."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from triptych.check.cases import Case
from triptych.check.reference import Reference
from triptych.client import TriptychError
from triptych.terminal.remote import Remote

EXACT_MARGIN = 1e-4
ROUNDED_MARGIN = 0.5
"""How far below the best logit a token's may lie, in float32 and with fewer bits."""

_PLAIN = {"temperature": 0, "repetition_penalty": 1, "return_token_ids": True}


@dataclass(frozen=True)
class Verdict:
    case: str
    passed: bool
    text: str


def compare(remote: Remote, model: str, reference: Reference, max_tokens: int, margin: float) -> Iterator[Verdict]:
    """Each case is asked twice, the second time from the caches."""
    for case in reference.cases():
        try:
            replies = [_ask(remote, model, case, max_tokens) for _ in range(2)]
        except TriptychError as error:
            yield Verdict(case.name, False, f"refused: {error.message}")
            continue
        inputs = reference.inputs(case)
        ours = (replies[0] if case.is_chat else replies[0]["choices"][0])["prompt_token_ids"]
        theirs = inputs["input_ids"][0].tolist()
        if ours != theirs:
            yield Verdict(case.name, False, f"the prompt differs: {len(ours)} tokens, against {len(theirs)}")
            continue
        answers = dict.fromkeys(tuple(reply["choices"][0]["token_ids"]) for reply in replies)
        verdicts = [_judge(case, [*answer], reference.logits(inputs, [*answer]), margin) for answer in answers]
        yield min(verdicts, key=lambda verdict: verdict.passed)


def _ask(remote: Remote, model: str, case: Case, max_tokens: int) -> Any:
    body = {"model": model, "max_tokens": max_tokens, **_PLAIN, **case.request}
    with remote.request("POST", "/v1/chat/completions" if case.is_chat else "/v1/completions", json=body) as response:
        return json.loads(response.read())


def _judge(case: Case, answer: list[int], logits: torch.Tensor, margin: float) -> Verdict:
    if len(logits) < len(answer):
        return Verdict(case.name, False, f"transformers stops after {len(logits)} of its {len(answer)} tokens")
    shortfalls = (logits.max(1).values - logits[range(len(answer)), answer]).tolist()
    for index, shortfall in enumerate(shortfalls):
        if not shortfall <= margin:
            tokens = f"{answer[index]}, and transformers prefers {int(logits[index].argmax())}"
            return Verdict(case.name, False, f"token {index + 1} is {tokens} by {shortfall:.3g}")
    ties = sum(shortfall > 0 for shortfall in shortfalls)
    others = f", and {ties} up to {max(shortfalls):.2g} below the best" if ties else ""
    return Verdict(case.name, True, f"{len(answer) - ties} tokens equal{others}")
