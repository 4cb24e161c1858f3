"""vLLM samples wherever it would choose as we do. Our own sampler takes over where a later attempt must repeat it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import msgspec
import torch
from vllm import SamplingParams as VllmParams
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from common.engine.grammar import Grammars
from common.engine.sampling.sampler import Sampler
from common.engine.sampling.scorer import Scorer, selected
from common.engine.vllm.job import Job
from common.scheduling.sampling_params import SamplingParams

_KEY = "triptych"
_VLLM_TEMPERATURES = 0.01, 2.0
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


def vllm_params(job: Job, vllm_may_draw: bool, speculates: bool) -> Any:
    ours, extra = job.sampling, {"kv_transfer_params": job.connector} if job.connector else {}
    fields: dict[str, Any] = {"temperature": 0}
    low, high = _VLLM_TEMPERATURES
    is_in_range = low <= ours.temperature <= high and ours.top_p > 0 and not ours.min_p
    is_plain_draw = vllm_may_draw and is_in_range and not ours.is_repeatable
    has_bans = ours.allowed_tokens or ours.min_tokens or ours.bad_words
    is_plain = not (has_bans or ours.grammar or ours.logit_bias) and (ours.is_greedy or is_plain_draw)
    if is_plain and _has_vllms_penalties(job, speculates):
        fields |= {name: getattr(ours, name) for name in _PENALTIES}
        if not ours.is_greedy:
            fields |= {"temperature": ours.temperature, "top_p": ours.top_p, "top_k": ours.top_k}
    else:
        extra[_KEY] = {"sampler": msgspec.msgpack.encode((ours, job.prompt_tokens, job.salt))}
    fields |= {"stop_token_ids": list(ours.stop_token_ids), "logprobs": ours.logprobs}
    return VllmParams(max_tokens=job.max_tokens, detokenize=False, extra_args=extra, **fields)


def _has_vllms_penalties(job: Job, speculates: bool) -> bool:
    """To vLLM, earlier attempts' tokens and prefill's first are prompt. Only repetition counts those alike."""
    ours = job.sampling
    by_output = max(abs(ours.presence_penalty), abs(ours.frequency_penalty))
    if speculates:  # the drafts' logits get only our processing
        return not by_output and ours.repetition_penalty == 1
    return not by_output or (by_output <= 2 and len(job.token_ids) == job.prompt_tokens)


@dataclass
class _Row:
    sampler: Sampler
    tokens: list[int]
    output: list[int]
    """vLLM goes on appending to it."""
    prompt_length: int

    def with_drafts(self, drafts: list[int]) -> tuple[Sampler, list[int]]:
        self.tokens += self.output[len(self.tokens) - self.prompt_length :]
        return self.sampler, self.tokens + drafts if drafts else self.tokens


class ExactSampling(LogitsProcessor):
    """Leaves scores of which vLLM, at temperature 0, takes the largest. So a draft is accepted only if it is the
    token that we would have chosen.
    """

    grammars: ClassVar[Grammars]

    def __init__(self, _config: Any, device: torch.device, *_: Any) -> None:
        self._scorer = Scorer(uses_triton=device.type == "cuda")  # vLLM needs Triton there anyway
        self._rows: dict[int, _Row] = {}
        self._drafts: Callable[[int], list[int]] = lambda _: []

    def join_speculation(self, runner: Any) -> None:
        """With speculation, vLLM takes no processor, and would give one only the row after the last draft."""
        runner.input_batch.logitsprocs.non_argmax_invariant.append(self)
        runner.rejection_sampler.apply_logits_processors = self._apply_to_drafts
        self._drafts = lambda row: runner.input_batch.spec_token_ids[row]

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._rows, batch_update, self._new_row)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        self._score(logits, [(row, self._rows[row], self._drafts(row)) for row in sorted(self._rows)])
        return logits

    def _apply_to_drafts(self, logits: torch.Tensor, _sampling: Any, step: Any) -> torch.Tensor:
        """`logits` has a row for the place of each draft."""
        starts, places = [0, *accumulate(step.num_draft_tokens)], []
        for row in sorted(self._rows):
            drafts = self._drafts(row)
            places += [(starts[row] + count, self._rows[row], drafts[:count]) for count in range(len(drafts))]
        self._score(logits, places)
        return logits

    def _score(self, logits: torch.Tensor, places: list[tuple[int, _Row, list[int]]]) -> None:
        if places:
            with selected(logits, [index for index, _, _ in places]) as part:
                due = [row.with_drafts(drafts) for _, row, drafts in places]
                self._scorer.score(part, due, [len(drafts) for _, _, drafts in places])

    def _new_row(self, params: Any, prompt: list[int], output: list[int]) -> _Row | None:
        if _KEY not in (params.extra_args or {}):
            return None
        packed = params.extra_args[_KEY]["sampler"]
        ours, prompt_tokens, salt = msgspec.msgpack.decode(packed, type=tuple[SamplingParams, int, bytes])
        return _Row(Sampler.of(ours, prompt_tokens, self.grammars, salt), list(prompt), output, len(prompt))
