"""What the router does, whichever API asks."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from common.release import release
from common.scheduling.duty import DutyChoice
from common.scheduling.quota import Quota
from router.auth.limits import TokenCharge
from router.balance.balancer import Balancer
from router.balance.pins import set_duty
from router.cluster.adapters import AdapterLoader, check_takes_adapters
from router.cluster.catalog import Catalog
from router.cluster.fleet import Fleet
from router.cluster.groups import NodeGroup
from router.cluster.loader import Loader
from router.deadlines.policy import Reservation
from router.drain import Drain
from router.errors import RequestError, refusal, too_many_requests
from router.generation.choices import Choices
from router.generation.planning import overlong_tokens, plan_choices
from router.generation.retry_loop import Generator
from router.generation.transcription import Transcription
from router.generation.window_decoder import WindowDecoder
from router.prompt.chat_model import ChatModel
from router.prompt.speech_model import SpeechModel
from router.request import ChatRequest, Prompt, Qos, SpeechRequest
from router.resources import SharedResources
from router.settings import ServingSettings
from router.telemetry.record import current_record
from router.telemetry.scrape import scrape
from router.telemetry.traces import Traces


class Service:
    def __init__(self, fleet: Fleet, settings: ServingSettings) -> None:
        self.resources = SharedResources(settings)
        self.catalog = Catalog(fleet, settings, self.resources)
        self.loader = Loader(self.catalog, fleet, settings)
        self.adapters = AdapterLoader(self.catalog, fleet, settings)
        self.drain = Drain(fleet, settings.drain_timeout_s)
        self.traces = Traces(settings.otlp_endpoint)
        self._fleet = fleet
        self._settings = settings
        self._generator = Generator(fleet, settings)
        self.balancer = Balancer(fleet, self._generator.meters, settings.targets)
        self._quota = Quota()
        self._has_joined = False

    def check_ready(self) -> None:
        """One model that can be served is enough: a probe must not take the router away from the others."""
        self.drain.check()
        errors = [self.catalog.readiness_error(entry) for entry in self.catalog.serving()]
        if None not in errors:
            raise next(filter(None, errors), RequestError("no model is loaded", status=503, code="no_nodes"))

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
        needed = await self.balancer.devices_needed()
        return await scrape(self._fleet, self._settings.peer_policy, is_ready, self.catalog.current(), needed)

    async def describe_fleet(self) -> dict[str, Any]:
        await self._fleet.refresh()
        return {
            "version": release(),
            "unreachable": [{"address": str(at), "reason": reason} for at, reason in self._fleet.unreachable().items()],
            "models": self.catalog.describe(),
            **self.loader.describe(),
            "warnings": [warning for entry in self.catalog.serving() for warning in self._fleet.warnings(entry.model)],
            "layouts": self.balancer.describe(),
            "nodes": sorted((node.describe() for node in self._fleet.nodes), key=lambda node: node["address"]),
        }

    async def set_duty(self, id_: str, duty: DutyChoice) -> dict[str, Any]:
        return (await set_duty(self._fleet, id_, duty)).describe()

    @asynccontextmanager
    async def chat(self, request: ChatRequest) -> AsyncIterator[Choices]:
        """Admits the request or raises. No node hears of it until its steps are read."""
        record, qos = current_record(), request.qos
        _, adapter = self.catalog.resolve(request.model, request.revision)
        async with self._chat_model(request.model, request.revision, qos) as (model, group, charge):
            if adapter:
                check_takes_adapters(group, model.id)
            model.admission.check([Reservation(qos.tenant, qos.due_s, 0, 1, 1)], group)  # before any download
            with record.taking_in(has_media=request.has_media):
                each = await plan_choices(request, model, adapter, group, self._generator.routing)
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

    async def tokenize(self, request: ChatRequest) -> tuple[ChatModel, Prompt, int]:
        """The prompt, which may be too long to answer, and the length of the context."""
        async with self._chat_model(request.model, request.revision, request.qos) as (model, group, _):
            (prompt,) = await model.prompts.build(request, overlong_tokens(group.max_tokens))
            return model, prompt, group.max_tokens

    async def detokenize(self, name: str | None, tokens: list[int], qos: Qos) -> str:
        def decode() -> str:
            if max(tokens, default=0) >= model.vocabulary:
                raise refusal("tokens", f"the model has only token ids below {model.vocabulary}")
            return str(model.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])  # this releases the GIL

        async with self._chat_model(name, None, qos) as (model, group, _):
            if len(tokens) > (limit := overlong_tokens(group.max_tokens)):
                raise refusal("tokens", f"there may be at most {limit}")
            return await self.resources.offload(qos.tenant, len(tokens), decode)

    def context_tokens(self, name: str) -> int | None:
        """None while no node serves the model."""
        with suppress(RequestError):
            return self._fleet.group(self.catalog.resolve(name)[0].model, needs_encoder=False).max_tokens
        return None

    @asynccontextmanager
    async def transcribe(self, request: SpeechRequest) -> AsyncIterator[Transcription]:
        """Admits the request and reads its file, or raises. No node hears of it until its windows are read."""
        entry, record = self.catalog.find(request.model), current_record()
        record.model = entry.model.name
        with self._admitted(request.qos) as charge:
            async with self.catalog.using(entry) as model:
                if not isinstance(model, SpeechModel):
                    raise RequestError(f"{entry.model.name} is a chat model; use /v1/chat/completions", param="model")
                group = await self._fleet.wait_for_group(model.id, needs_encoder=True)
                decoder = WindowDecoder(model, self._generator, request, group.max_tokens)
                with record.taking_in(has_media=True):
                    sound = await model.read(request.file, request.qos.claim)
                with closing(sound):
                    transcription = Transcription(decoder, sound, request.qos, model.prompts.rows)
                    charge.raise_to(sum(each.prompt_tokens + each.output_tokens for each in transcription.reservations))
                    with model.admission.reserved(transcription.reservations, group):
                        usage = decoder.usage
                        try:
                            with _charged(charge, lambda: usage.input_tokens + usage.output_tokens, request.qos):
                                yield transcription
                        finally:
                            record.input_tokens = usage.input_tokens

    @asynccontextmanager
    async def _chat_model(
        self, name: str | None, revision: str | None, qos: Qos
    ) -> AsyncIterator[tuple[ChatModel, NodeGroup, TokenCharge]]:
        entry, _ = self.catalog.resolve(name, revision)
        current_record().model = entry.model.name
        with self._admitted(qos) as charge:
            async with self.catalog.using(entry) as model:
                if not isinstance(model, ChatModel):
                    message = f"{entry.model.name} is a speech model; use /v1/audio/transcriptions"
                    raise RequestError(message, param="model")
                yield model, await self._fleet.wait_for_group(model.id, needs_encoder=False), charge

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
