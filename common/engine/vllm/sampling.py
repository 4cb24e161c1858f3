"""vLLM samples what has no state. Our own sampler takes over where a later attempt must choose the same."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, ClassVar

import msgspec
import torch
from vllm import SamplingParams as VllmParams
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from common.engine.grammar import Grammars
from common.engine.sampler import Sampler, score
from common.engine.vllm.job import Job
from common.scheduling.sampling_params import SamplingParams

_KEY = "triptych"
_VLLM_TEMPERATURES = 0.01, 2.0


def vllm_params(job: Job, vllm_may_draw: bool) -> Any:
    ours, extra = job.sampling, {"kv_transfer_params": job.connector} if job.connector else {}
    fields: dict[str, Any] = {"temperature": 0}
    low, high = _VLLM_TEMPERATURES
    is_in_range = low <= ours.temperature <= high and ours.top_p > 0 and not ours.min_p
    is_plain_draw = vllm_may_draw and is_in_range and not ours.is_repeatable
    # vLLM takes the tokens of earlier attempts, and prefill's first, for prompt: it would not count them.
    has_state = ours.presence_penalty or ours.frequency_penalty or ours.repetition_penalty != 1
    has_bans = ours.allowed_tokens or ours.min_tokens or ours.bad_words
    if has_state or has_bans or ours.grammar or ours.logit_bias or not (ours.is_greedy or is_plain_draw):
        extra[_KEY] = {"sampler": msgspec.msgpack.encode((ours, job.prompt_tokens, job.salt))}
    elif not ours.is_greedy:
        fields = {"temperature": ours.temperature, "top_p": ours.top_p, "top_k": ours.top_k}
    fields |= {"stop_token_ids": list(ours.stop_token_ids), "logprobs": ours.logprobs}
    return VllmParams(max_tokens=job.max_tokens, detokenize=False, extra_args=extra, **fields)


class ExactSampling(LogitsProcessor):
    """Leaves scores of which vLLM, at temperature 0, takes the largest. So a draft is accepted only if it is the
    token that we would have chosen.
    """

    grammars: ClassVar[Grammars]

    def __init__(self, *_: Any) -> None:
        self._rows: dict[int, tuple[Sampler, list[int], list[int]]] = {}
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
        for row, (sampler, prompt, output) in self._rows.items():
            score(logits[row : row + 1], [(sampler, prompt + output + self._drafts(row))])
        return logits

    def _apply_to_drafts(self, logits: torch.Tensor, _sampling: Any, step: Any) -> torch.Tensor:
        """`logits` has a row for the place of each draft."""
        starts = [0, *accumulate(step.num_draft_tokens)]
        for row, (sampler, prompt, output) in self._rows.items():
            if drafts := self._drafts(row):
                due = [(sampler, prompt + output + drafts[:count]) for count in range(len(drafts))]
                score(logits[starts[row] : starts[row + 1]], due)
        return logits

    def _new_row(
        self, params: Any, prompt: list[int], output: list[int]
    ) -> tuple[Sampler, list[int], list[int]] | None:
        """vLLM goes on appending to `output`."""
        if _KEY not in (params.extra_args or {}):
            return None
        packed = params.extra_args[_KEY]["sampler"]
        ours, prompt_tokens, salt = msgspec.msgpack.decode(packed, type=tuple[SamplingParams, int, bytes])
        return Sampler.of(ours, prompt_tokens, self.grammars, salt), prompt, output
