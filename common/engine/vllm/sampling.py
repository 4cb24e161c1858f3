"""vLLM samples what has no state. Our own sampler takes over where a later attempt must choose the same."""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
import torch
from vllm import SamplingParams as VllmParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from common.engine.grammar import Grammars
from common.engine.sampler import Sampler, score
from common.engine.vllm.job import Job
from common.scheduling.sampling_params import SamplingParams

_KEY = "triptych"
_VLLM_TEMPERATURES = 0.01, 2.0


def vllm_params(job: Job) -> Any:
    ours, extra = job.sampling, {"kv_transfer_params": job.connector} if job.connector else {}
    fields: dict[str, Any] = {"temperature": 0}
    low, high = _VLLM_TEMPERATURES
    is_plain_draw = not ours.is_repeatable and low <= ours.temperature <= high and ours.top_p > 0 and not ours.min_p
    # vLLM takes the tokens of earlier attempts, and prefill's first, for prompt: it would not count them.
    has_state = ours.presence_penalty or ours.frequency_penalty or ours.repetition_penalty != 1
    has_bans = ours.allowed_tokens or ours.min_tokens or ours.bad_words
    if has_state or has_bans or ours.grammar or ours.logit_bias or not (ours.is_greedy or is_plain_draw):
        extra[_KEY] = {"sampler": msgspec.msgpack.encode((ours, job.prompt_tokens, job.salt))}
    elif not ours.is_greedy:
        fields = {"temperature": ours.temperature, "top_p": ours.top_p, "top_k": ours.top_k}
    fields |= {"stop_token_ids": list(ours.stop_token_ids), "logprobs": ours.logprobs}
    return VllmParams(max_tokens=job.max_tokens, detokenize=False, extra_args=extra, **fields)


class ExactSampling(AdapterLogitsProcessor):
    """Leaves scores of which vLLM, at temperature 0, takes the largest."""

    grammars: ClassVar[Grammars]

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        if _KEY not in (params.extra_args or {}):
            return None
        packed = params.extra_args[_KEY]["sampler"]
        ours, prompt_tokens, salt = msgspec.msgpack.decode(packed, type=tuple[SamplingParams, int, bytes])
        sampler = Sampler.of(ours, prompt_tokens, self.grammars, salt)

        def process(prompt: list[int], output: list[int], logits: torch.Tensor) -> torch.Tensor:
            score(logits[None], [(sampler, prompt + output)])
            return logits

        return process
