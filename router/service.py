"""What the router does, whichever API asks."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing
from typing import Any

from common.engine.sampling_params import SamplingParams
from router.chat_model import ChatModel
from router.errors import RequestError, too_long
from router.fleet import Fleet
from router.generation import Answer, Generator
from router.request import ChatRequest, SpeechRequest
from router.settings import ServingSettings
from router.speech_model import SpeechModel
from router.text import Detokenizer, StopFilter
from router.transcription import Transcription

ServedModel = ChatModel | SpeechModel


class Service:
    def __init__(self, models: list[ServedModel], fleet: Fleet, settings: ServingSettings) -> None:
        self.models = {model.id.name: model for model in models}
        self.fleet = fleet
        self._generator = Generator(fleet, settings)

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
        if not isinstance(model, ChatModel):
            raise RequestError(f"{request.model} is a speech model; use /v1/audio/transcriptions", param="model")
        limit = (await self.fleet.wait_for_team(model.id, needs_encoder=False)).max_tokens
        detokenizer, stops = Detokenizer(model.tokenizer.decode), StopFilter(request.stop)
        with ExitStack() as held:
            answer = Answer(await model.prompt(request, limit, held))
            sampling = _sampling(request, model, len(answer.prompt.token_ids), limit)
            async with aclosing(self._generator.tokens(answer, sampling, arrival_ns)) as tokens:
                async for token in tokens:
                    reason = sampling.finish_reason(token, len(answer.token_ids))
                    text = "" if reason == "stop" else detokenizer.add(token)
                    text = stops.add(text + detokenizer.flush(), last=True) if reason else stops.add(text, last=False)
                    answer.finish_reason = "stop" if stops.stopped else reason
                    if answer.finish_reason:
                        break
                    yield text, answer
        yield text, answer  # after the nodes were told, so that a slow reader holds nothing of theirs

    async def transcribe(self, request: SpeechRequest) -> AsyncGenerator[tuple[str, float], None]:
        """Yields at least once, with new text and the sound's duration in seconds."""
        arrival_ns = time.time_ns()
        model = self.model(request.model)
        if not isinstance(model, SpeechModel):
            raise RequestError(f"{request.model} is a chat model; use /v1/chat/completions", param="model")
        limit = (await self.fleet.wait_for_team(model.id, needs_encoder=True)).max_tokens
        transcription = Transcription(model, self._generator, request, limit, arrival_ns)
        with closing(await model.read(request.file)) as sound:
            async with aclosing(transcription.texts(sound)) as texts:
                async for text in texts:
                    yield text, sound.duration_s


def _sampling(request: ChatRequest, model: ChatModel, prompt_tokens: int, limit: int) -> SamplingParams:
    max_tokens = request.max_tokens or limit - prompt_tokens
    if prompt_tokens + max_tokens > limit:
        raise too_long(f"the prompt's {prompt_tokens} tokens and max_tokens {max_tokens} exceed the limit of {limit}")
    if any(token >= model.vocabulary for token in request.sampling.get("logit_bias", ())):
        raise RequestError(f"logit_bias: token ids must be below {model.vocabulary}", param="logit_bias")
    seed = secrets.randbits(63)  # fixed here, so that all attempts agree
    fields = {"seed": seed, **model.sampling_defaults, **request.sampling}
    fields["is_repeatable"] = "seed" in request.sampling
    return SamplingParams(
        max_tokens, stop_token_ids=frozenset() if request.ignore_eos else model.eos_token_ids, **fields
    )
