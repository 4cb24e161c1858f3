"""What the router does, whichever API asks."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from common.scheduling.quota import Quota
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import Priority
from router.auth.limits import TokenCharge
from router.cluster.catalog import Catalog
from router.cluster.fleet import Fleet
from router.cluster.groups import NodeGroup
from router.cluster.loader import Loader
from router.deadlines.policy import Reservation
from router.drain import Drain
from router.errors import RequestError, too_long, too_many_requests
from router.generation.choices import Choice, Choices
from router.generation.retry_loop import Answer, Generator
from router.generation.transcription import Transcription
from router.prompt.chat_model import ChatModel
from router.prompt.speech_model import SpeechModel
from router.request import ChatRequest, Prompt, Qos, SpeechRequest
from router.resources import INLINE_BYTES, SharedResources
from router.settings import ServingSettings
from router.telemetry.record import current_record
from router.telemetry.scrape import scrape
from router.telemetry.traces import Traces

_MAX_LOGPROBS_IN_ALL = 2**23


class Service:
    def __init__(self, fleet: Fleet, settings: ServingSettings) -> None:
        self.resources = SharedResources(settings)
        self.catalog = Catalog(fleet, settings, self.resources)
        self.loader = Loader(self.catalog, fleet, settings)
        self.drain = Drain(fleet, settings.drain_timeout_s)
        self.traces = Traces(settings.otlp_endpoint)
        self._fleet = fleet
        self._settings = settings
        self._generator = Generator(fleet, settings)
        self._quota = Quota()
        self._has_joined = False

    def check_ready(self) -> None:
        """One model that can be served is enough: a probe must not take the router away from the others."""
        self.drain.check()
        readiness_error = RequestError("no model is loaded", status=503, code="no_nodes")
        for entry in self.catalog.serving():
            try:
                self._fleet.group(entry.model, entry.has_tower)
                return
            except RequestError as error:
                readiness_error = error
        raise readiness_error

    async def readiness_error(self) -> str | None:
        """Why a load balancer should pass this router over.

        A role that goes missing later is no reason: all routers would go, and take with them the requests that need
        no such node, the wait for its successor, and the error that names it.
        """
        try:
            self.drain.check()
            if not self._has_joined and (self.catalog.serving() or not self._fleet.parents):
                self.check_ready()
        except RequestError as error:
            return str(error)
        self._has_joined = True
        return None

    async def metrics(self) -> bytes:
        is_ready = False
        with suppress(RequestError):
            self.check_ready()
            is_ready = True
        return await scrape(self._fleet, self._settings.peer_policy, is_ready, self.catalog.current())

    async def describe_fleet(self) -> dict[str, Any]:
        await self._fleet.refresh()
        return {
            "models": self.catalog.describe(),
            **self.loader.describe(),
            "warnings": [warning for entry in self.catalog.serving() for warning in self._fleet.warnings(entry.model)],
            "nodes": sorted((node.describe() for node in self._fleet.nodes), key=lambda node: node["address"]),
        }

    @asynccontextmanager
    async def chat(self, request: ChatRequest) -> AsyncIterator[Choices]:
        """Admits the request or raises. No node hears of it until its steps are read."""
        entry, qos = self.catalog.find(request.model, request.revision), request.qos
        record = current_record()
        record.model = entry.model.name
        with self._admitted(qos) as charge:
            async with self.catalog.using(entry) as model:
                if not isinstance(model, ChatModel):
                    raise RequestError(
                        f"{request.model} is a speech model; use /v1/audio/transcriptions", param="model"
                    )
                group = await self._fleet.wait_for_group(model.id, needs_encoder=False)
                model.admission.check([Reservation(qos.tenant, qos.due_s, 0, 1, 1)], group)  # before any download
                with record.taking_in(has_media=request.has_media):
                    grammar = await model.grammar(request)
                    prompts = await model.prompts(request, group.max_tokens)
                each: list[Choice] = []
                for prompt in prompts:
                    sampling = _sampling(request, model, len(prompt.token_ids), group, grammar)
                    uncached = self._generator.routing.uncached(group, prompt)
                    each += _choices(request, model, prompt, sampling, uncached, len(each))
                    if len(prompt.token_ids) > INLINE_BYTES:
                        await asyncio.sleep(0)
                choices = Choices(request, model, self._generator, each, group.concurrent_choices(len(each)))
                output_tokens = sum(request.max_tokens or choice.reservation.output_tokens for choice in each)
                charge.raise_to(choices.prompt_tokens + output_tokens)
                group = await self._fleet.wait_for_group(model.id, needs_encoder=bool(each[0].answer.prompt.pieces))
                with model.admission.reserved([choice.reservation for choice in each], group):
                    try:
                        with _charged(charge, lambda: choices.prompt_tokens + choices.usage.output_tokens, qos):
                            yield choices
                    finally:
                        record.input_tokens = choices.usage.input_tokens

    async def transcribe(self, request: SpeechRequest) -> AsyncGenerator[tuple[str, float], None]:
        """Yields at least once, with new text and the sound's duration in seconds."""
        entry, record = self.catalog.find(request.model), current_record()
        record.model = entry.model.name
        with self._admitted(request.qos) as charge:
            async with self.catalog.using(entry) as model:
                if not isinstance(model, SpeechModel):
                    raise RequestError(f"{request.model} is a chat model; use /v1/chat/completions", param="model")
                group = await self._fleet.wait_for_group(model.id, needs_encoder=True)
                transcription = Transcription(model, self._generator, request, group.max_tokens)
                with record.taking_in(has_media=True):
                    sound = await model.read(request.file, request.qos.claim)
                with closing(sound):
                    reservations = transcription.reservations(sound)
                    charge.raise_to(
                        sum(reservation.prompt_tokens + reservation.output_tokens for reservation in reservations)
                    )
                    with (
                        model.admission.reserved(reservations, group),
                        _charged(charge, lambda: transcription.used_tokens, request.qos),
                    ):
                        async with aclosing(transcription.texts(sound, reservations)) as texts:
                            async for text in texts:
                                record.input_tokens = transcription.input_tokens
                                yield text, sound.duration_s

    @contextmanager
    def _admitted(self, qos: Qos) -> Iterator[TokenCharge]:
        if not self._quota.has_room(qos.tenant, limit := self._settings.max_requests):
            raise too_many_requests(limit)
        charge = TokenCharge(qos.limits, qos.estimated_tokens)
        self._quota.take(qos.tenant)
        try:
            yield charge
        finally:
            self._quota.give_back(qos.tenant)
            charge.settle()


@contextmanager
def _charged(charge: TokenCharge, used_tokens: Callable[[], int], qos: Qos) -> Iterator[None]:
    """Nodes work on a prompt before its first token, so a client that leaves or times out by then still pays for it.

    Only a request that the server fails or displaces before that token is free.
    """
    is_free = False
    try:
        yield
    except RequestError as error:
        is_free = error.code != "stalled"
        raise
    finally:
        if not (is_free or qos.claim.was_revoked) or qos.claim.is_answering:
            charge.used_tokens = used_tokens()


def _sampling(
    request: ChatRequest, model: ChatModel, prompt_tokens: int, group: NodeGroup, grammar: str | None
) -> SamplingParams:
    limit = group.max_tokens
    room = limit - prompt_tokens
    if request.qos.tenant.priority is Priority.INTERACTIVE:  # those that might each fill the pool would run one by one
        room = min(room, max(1, (group.decode_kv_tokens - prompt_tokens) // 2))
    if request.logprobs is not None:  # they wait in the router until the client reads them
        most = _MAX_LOGPROBS_IN_ALL // (request.choices * (1 + request.logprobs))
        if (request.max_tokens or 0) > most:
            message = f"max_tokens: with so many choices and logprobs, it may be at most {most}"
            raise RequestError(message, param="max_tokens")
        room = min(room, most)
    max_tokens = request.max_tokens or min(request.default_max_tokens or limit, room)
    if prompt_tokens + max_tokens > limit:
        raise too_long(f"the prompt's {prompt_tokens} tokens and max_tokens {max_tokens} exceed the limit of {limit}")
    if (bias := request.sampling.get("logit_bias")) and bias.largest_token >= model.vocabulary:
        raise RequestError(f"logit_bias: token ids must be below {model.vocabulary}", param="logit_bias")
    seed = secrets.randbits(63)  # fixed here, so that all attempts agree
    fields = {"seed": seed, **model.sampling_defaults, **request.sampling}
    fields |= {"is_repeatable": "seed" in request.sampling, "grammar": grammar, "logprobs": request.logprobs}
    return SamplingParams(
        max_tokens, stop_token_ids=frozenset() if request.ignore_eos else model.eos_token_ids, **fields
    )


def _choices(
    request: ChatRequest,
    model: ChatModel,
    prompt: Prompt,
    sampling: SamplingParams,
    uncached: tuple[int, int],
    first_index: int,
) -> list[Choice]:
    """The first keeps the request's seed, so it is the same answer whatever `n` is."""
    qos, (rows, tokens) = request.qos, uncached
    length = sampling.max_tokens if request.ignore_eos else model.admission.expected_length(sampling.max_tokens)
    choices = []
    for number in range(request.n):
        seed = int.from_bytes(blake3(f"{sampling.seed}/{number}".encode()).digest(8)) if number else sampling.seed
        reservation = Reservation(qos.tenant, qos.due_s, 0 if number else rows, 1 if number else tokens, length)
        choices.append(
            Choice(
                first_index + number, Answer(prompt, first_index + number), replace(sampling, seed=seed), reservation
            )
        )
    return choices
