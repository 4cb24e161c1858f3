"""The life of a request, from its messages to its last token, over as many attempts as it takes."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from common.engine.sampling_params import SamplingParams
from router.attempt import Attempt, InterruptedAttemptError, PreemptedError
from router.errors import RequestError, too_long
from router.fleet import Fleet
from router.model import ServedModel
from router.request import ChatRequest, Prompt
from router.settings import ServingSettings
from router.text import Detokenizer, StopFilter

log = logging.getLogger(__name__)

_MAX_INTERRUPTIONS = 3  # so that a request that crashes nodes cannot take the fleet down
_RETRY_DELAY_S = 0.05  # a peer may report a dead node just before we notice it ourselves


@dataclass
class Answer:
    """A request's progress so far."""

    prompt: Prompt
    token_ids: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None


class Service:
    def __init__(self, models: list[ServedModel], fleet: Fleet, settings: ServingSettings) -> None:
        self.models = {model.id.name: model for model in models}
        self.fleet = fleet
        self._settings = settings

    def check_ready(self) -> None:
        for model in self.models.values():
            self.fleet.team(model.id, model.has_tower)

    def describe_fleet(self) -> dict[str, Any]:
        return {
            "models": [{"name": model.id.name, "revision": model.id.revision} for model in self.models.values()],
            "nodes": sorted((node.describe() for node in self.fleet.nodes), key=lambda node: node["address"]),
        }

    def model(self, name: str) -> ServedModel:
        if name not in self.models:
            message = f"the model {name[:200]!r} is not served here. Served: {', '.join(self.models)}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        return self.models[name]

    async def chat(self, request: ChatRequest) -> AsyncGenerator[tuple[str, Answer], None]:
        """Yields once for each token, with the text that it adds. Closing this cancels the work on every node."""
        arrival_ns = time.time_ns()
        model = self.model(request.model)
        limit = (await self.fleet.wait_for_team(model.id, needs_encoder=False)).max_tokens
        answer = Answer(await model.prompt(request, limit))
        sampling = _sampling(request, model, len(answer.prompt.token_ids), limit)
        detokenizer, stops = Detokenizer(model.tokenizer.decode), StopFilter(request.stop)
        async with aclosing(self._generate(answer, sampling, arrival_ns)) as tokens:
            async for token in tokens:
                reason = sampling.finish_reason(token, len(answer.token_ids))
                text = "" if reason == "stop" else detokenizer.add(token)
                text = stops.add(text + detokenizer.flush(), last=True) if reason else stops.add(text, last=False)
                answer.finish_reason = "stop" if stops.stopped else reason
                if answer.finish_reason:
                    break
                yield text, answer
        yield text, answer  # after the nodes were told, so that a slow reader holds nothing of theirs

    async def _generate(self, answer: Answer, sampling: SamplingParams, arrival_ns: int) -> AsyncGenerator[int, None]:
        """Preemption and failover are one operation: submit the prompt and the output so far again."""
        prompt, output, settings = answer.prompt, answer.token_ids, self._settings
        interruptions = 0
        while True:
            team = await self.fleet.wait_for_team(prompt.model, needs_encoder=bool(prompt.pieces))
            attempt = Attempt(team, prompt, output, sampling, arrival_ns, settings.transport)
            try:
                while True:
                    output.append(await attempt.next_token(settings.stall_timeout_s))
                    if len(output) == 1:
                        answer.cached_tokens = attempt.cached_tokens
                    yield output[-1]
            except PreemptedError:
                continue
            except InterruptedAttemptError as error:
                interruptions += 1
                if interruptions > _MAX_INTERRUPTIONS:
                    message = f"the request failed {interruptions} times; last: {error}"
                    raise RequestError(message, status=503, code="interrupted") from error
                log.warning("resuming a request: %s", error)
            finally:
                attempt.close()
            await asyncio.sleep(_RETRY_DELAY_S * interruptions)


def _sampling(request: ChatRequest, model: ServedModel, prompt_tokens: int, limit: int) -> SamplingParams:
    max_tokens = request.max_tokens or limit - prompt_tokens
    if prompt_tokens + max_tokens > limit:
        raise too_long(f"the prompt's {prompt_tokens} tokens and max_tokens {max_tokens} exceed the limit of {limit}")
    if any(token >= model.vocabulary for token in request.sampling.get("logit_bias", ())):
        raise RequestError(f"logit_bias: token ids must be below {model.vocabulary}", param="logit_bias")
    fields = {"seed": secrets.randbits(63), **request.sampling}  # fixed here, so that all attempts agree
    return SamplingParams(
        max_tokens, stop_token_ids=frozenset() if request.ignore_eos else model.eos_token_ids, **fields
    )
