"""Turns a request into its choices: for each, a prompt, how its tokens are chosen, and how they are read."""

import asyncio
import dataclasses
import secrets
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from common.identity import Adapter
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import Priority
from router.cluster.groups import NodeGroup
from router.deadlines.policy import Reservation
from router.errors import refusal, too_long
from router.generation.choices import Choice
from router.generation.output import Output, Reading
from router.generation.retry_loop import Answer
from router.placement.routing import Routing
from router.prompt.chat_model import ChatModel
from router.request import ChatRequest, Prompt
from router.resources import INLINE_BYTES

_MAX_LOGPROBS_IN_ALL = 2**23
_OVERLONG_TOKENS = 2**18


def overlong_tokens(context_tokens: int) -> int:
    """How long a prompt may be that is only counted, or cut to fit."""
    return max(_OVERLONG_TOKENS, 2 * context_tokens)


async def plan_choices(
    request: ChatRequest, model: ChatModel, adapter: Adapter | None, group: NodeGroup, routing: Routing
) -> list[Choice]:
    """A prompt's first choice keeps the request's seed, so it is the same answer whatever `n` is."""
    _check_token_ids(request, model.vocabulary)
    qos, prompts = request.qos, await _prompts(request, model, group.max_tokens)
    if adapter:
        prompts = [dataclasses.replace(prompt, adapter=adapter) for prompt in prompts]
    reasoning, tool_format = model.reasoning(request, prompts[0]), model.tool_format if request.tools else None
    reading = Reading(model.tokenizer, model.hidden_tokens(request), reasoning, tool_format)
    fields = _sampling_fields(request, model)
    fields["grammar"] = await model.grammar(request, reasoning)
    fields["bad_words"] += await model.bad_words(request)
    choices: list[Choice] = []
    for prompt in prompts:
        sampling = SamplingParams(_max_tokens(request, len(prompt.token_ids), group), **fields)
        rows, tokens = routing.uncached(group, prompt)
        length = sampling.max_tokens if request.ignore_eos else model.admission.expected_length(sampling.max_tokens)
        length = max(length, sampling.min_tokens)
        for number in range(request.n):
            seed = int.from_bytes(blake3(f"{sampling.seed}/{number}".encode()).digest(8)) if number else sampling.seed
            index, own = len(choices), replace(sampling, seed=seed)
            reservation = Reservation(qos.tenant, qos.due_s, 0 if number else rows, 1 if number else tokens, length)
            output = Output(index, request, own, reading, prompt.token_ids)
            choices.append(Choice(index, Answer(prompt, index), own, reservation, output))
        if len(prompt.token_ids) > INLINE_BYTES:
            await asyncio.sleep(0)
    return choices


async def _prompts(request: ChatRequest, model: ChatModel, limit: int) -> list[Prompt]:
    if (length := request.rendering.truncate_to) is None:
        prompts = await model.prompts.build(request, limit)
    elif request.has_media:
        raise refusal("truncate_prompt_tokens", "a prompt with media cannot be cut")
    else:
        length = max(1, limit - (request.max_tokens or request.default_max_tokens or 1)) if length < 0 else length
        kept = slice(-length, None) if request.rendering.truncation_side == "left" else slice(length)
        whole = await model.prompts.build(request, overlong_tokens(limit))
        prompts = [dataclasses.replace(prompt, token_ids=prompt.token_ids[kept]) for prompt in whole]
    for prompt in prompts:
        if not prompt.token_ids:
            raise refusal("prompt", "it is empty, and the model needs tokens to continue")
        if len(prompt.token_ids) >= limit:
            raise too_long(limit, f"it has {len(prompt.token_ids)} tokens, and the answer needs at least one more")
    return prompts


def _max_tokens(request: ChatRequest, prompt_tokens: int, group: NodeGroup) -> int:
    limit, least = group.max_tokens, request.sampling.get("min_tokens", 0)
    room = limit - prompt_tokens
    if request.qos.tenant.priority is Priority.INTERACTIVE:  # those that might each fill the pool would run one by one
        room = min(room, max(1, least, (group.decode_kv_tokens - prompt_tokens) // 2))
    if request.logprobs is not None:  # they wait in the router until the client reads them
        most = _MAX_LOGPROBS_IN_ALL // (request.choices * (1 + request.logprobs))
        if (request.max_tokens or 0) > most:
            raise refusal("max_tokens", f"with so many choices and logprobs, it may be at most {most}")
        room = min(room, most)
    max_tokens = request.max_tokens or min(request.default_max_tokens or limit, room)
    if prompt_tokens + max_tokens > limit:
        raise too_long(limit, f"its {prompt_tokens} tokens and max_tokens {max_tokens} exceed that")
    if least > max_tokens:
        raise refusal("min_tokens", f"the answer may have at most {max_tokens} tokens")
    return max_tokens


def _sampling_fields(request: ChatRequest, model: ChatModel) -> dict[str, Any]:
    all_stops = model.eos_token_ids | request.stop_token_ids
    return {
        "seed": secrets.randbits(63),  # fixed here, so that all attempts agree
        **model.sampling_defaults,
        **request.sampling,
        "is_repeatable": "seed" in request.sampling,
        "logprobs": request.logprobs,
        "stop_token_ids": request.stop_token_ids if request.ignore_eos else all_stops,
        "banned_early_tokens": tuple(all_stops) if request.sampling.get("min_tokens") else (),
    }


def _check_token_ids(request: ChatRequest, vocabulary: int) -> None:
    bias = request.sampling.get("logit_bias")
    largest = {
        "logit_bias": bias.largest_token if bias else 0,
        "stop_token_ids": max(request.stop_token_ids, default=0),
        "allowed_token_ids": max(request.sampling.get("allowed_tokens", ()), default=0),
    }
    for param, token in largest.items():
        if token >= vocabulary:
            raise refusal(param, f"token ids must be below {vocabulary}")
