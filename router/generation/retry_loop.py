"""From a prompt to its last token, over as many attempts as it takes."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from itertools import count

from common.identity import ModelId
from common.rpc.protocol import Generation
from common.scheduling.sampling_params import SamplingParams
from router.balance.meter import TrafficMeter
from router.cluster.fleet import Fleet
from router.cluster.groups import NodeGroup
from router.deadlines.policy import Reservation
from router.generation.attempt import Attempt, InterruptedAttemptError, PreemptedError
from router.generation.retries import PROGRESS_TOKENS, HeadStart, Retries
from router.generation.token_queue import SampledToken
from router.placement.routing import Route, Routing
from router.request import Prompt
from router.settings import ServingSettings
from router.telemetry.latency import LatencyRecorder

log = logging.getLogger(__name__)


@dataclass
class Answer:
    """A request's progress so far."""

    prompt: Prompt
    choice: int = 0
    token_ids: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    has_more: bool = False
    """Whether the next token has come already."""


class Generator:
    def __init__(self, fleet: Fleet, settings: ServingSettings) -> None:
        self.routing = Routing(settings.local_prefill_tokens, settings.targets)
        self.meters = defaultdict[ModelId, TrafficMeter](TrafficMeter)
        self._fleet = fleet
        self._settings = settings
        self._head_start = HeadStart()

    async def tokens(
        self, answer: Answer, sampling: SamplingParams, arrival_ns: int, reservation: Reservation
    ) -> AsyncGenerator[SampledToken, None]:
        """The caller closes this at the last token, which ends the work on every node.

        Preemption and failover are one operation: submit the prompt and the output so far again.
        """
        prompt, output, tenant = answer.prompt, answer.token_ids, reservation.tenant
        retries, recorder = Retries(), LatencyRecorder(tenant.priority)
        variant, is_suspect = None, False
        meter = self.meters[prompt.model]
        with self._head_start.ending(retries), meter.counting(prompt, reservation, output, sampling.max_tokens):
            for number in count():
                # What has been said so far would be a stranger's words to other weights.
                group = await self._fleet.wait_for_group(prompt.model, bool(prompt.pieces), variant if output else None)
                retries.check(group)
                if is_suspect and await self._head_start.wait():
                    group = await self._fleet.wait_for_group(prompt.model, bool(prompt.pieces), group.variant)
                variant, before, is_suspect = group.variant, len(output), False
                work = Generation(
                    *(secrets.randbits(63), prompt.model, prompt.token_ids + output, len(prompt.token_ids), sampling),
                    arrival_ns=arrival_ns,
                    has_deadline=reservation.due_s is not None,
                    tenant=tenant,
                    is_resumed=number > 0,
                    request_id=recorder.record.id,
                    is_traced=bool(recorder.record.timeline),
                    salt=prompt.salt,
                    adapter=prompt.adapter,
                )
                route = self._route(group.least_suspect(retries.suspicions), answer, sampling, reservation)
                recorder.begin_attempt(answer.choice, number)
                attempt = Attempt(work, prompt, route, self.routing, self._settings, recorder)
                try:
                    attempt.start()
                    sampled = await attempt.tokens.take()
                    if not output:
                        answer.cached_tokens = attempt.cached_tokens
                    while True:
                        output.append(sampled[0])
                        reservation.produced += 1
                        answer.has_more = attempt.tokens.has_token
                        if len(output) - before == PROGRESS_TOKENS:
                            self._head_start.end(retries)
                        yield sampled
                        sampled = await attempt.tokens.take()
                except PreemptedError:
                    recorder.end_attempt(preempted="for memory")
                except InterruptedAttemptError as error:
                    recorder.end_attempt(interrupted=str(error))
                    is_suspect = len(output) - before < PROGRESS_TOKENS
                    if is_suspect:
                        self._head_start.end(retries)
                    else:
                        self._head_start.begin(retries)
                    await asyncio.sleep(retries.delay_s)
                    retries.count(str(error), error.suspects, len(output) - before)
                    recorder.on_failover(error.suspects, error.kind)
                    log.warning("resuming a request: %s", error, extra=recorder.record.about())
                finally:
                    recorder.end_attempt()
                    attempt.close()

    def _route(self, group: NodeGroup, answer: Answer, sampling: SamplingParams, reservation: Reservation) -> Route:
        has_decode = len(answer.token_ids) + 1 < sampling.max_tokens
        return self.routing.route(group, answer.prompt, answer.token_ids, has_decode, reservation)
