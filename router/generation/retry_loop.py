"""From a prompt to its last token, over as many attempts as it takes."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from itertools import count

from common.rpc.protocol import Generation
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import Priority
from router.cluster.fleet import Fleet
from router.deadlines.policy import Reservation
from router.generation.attempt import Attempt, InterruptedAttemptError, PreemptedError
from router.generation.retries import Retries
from router.generation.token_queue import SampledToken
from router.placement.routing import Routing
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
        self.routing = Routing(settings.local_prefill_tokens)
        self._fleet = fleet
        self._settings = settings

    async def tokens(
        self, answer: Answer, sampling: SamplingParams, arrival_ns: int, reservation: Reservation
    ) -> AsyncGenerator[SampledToken, None]:
        """The caller closes this at the last token, which ends the work on every node.

        Preemption and failover are one operation: submit the prompt and the output so far again.
        """
        prompt, output, settings = answer.prompt, answer.token_ids, self._settings
        retries, recorder, tenant = Retries(), LatencyRecorder(reservation.tenant.priority), reservation.tenant
        # Background prompts must not slow streams down, and a deadline was forecast for the way through prefill.
        may_be_local = tenant.priority is not Priority.BACKGROUND and reservation.due_s is None
        for number in count():
            group = await self._fleet.wait_for_group(prompt.model, needs_encoder=bool(prompt.pieces))
            retries.check(group)
            group, before = group.least_suspect(retries.suspicions), len(output)
            route = self.routing.route(group, prompt, output, before + 1 < sampling.max_tokens, may_be_local)
            work = Generation(
                *(secrets.randbits(63), prompt.model, prompt.token_ids + output, len(prompt.token_ids), sampling),
                arrival_ns=arrival_ns,
                tenant=tenant,
                is_resumed=number > 0,
                request_id=recorder.record.id,
                is_traced=bool(recorder.record.timeline),
            )
            recorder.begin_attempt(answer.choice, number)
            attempt = Attempt(work, prompt, route, self.routing, settings, recorder)
            try:
                attempt.start()
                with self._fleet.throttling_neighbours(route.ttft_nodes, tenant.priority):
                    sampled = await attempt.tokens.take()
                if not output:
                    answer.cached_tokens = attempt.cached_tokens
                while True:
                    output.append(sampled[0])
                    reservation.produced += 1
                    answer.has_more = attempt.tokens.has_token
                    yield sampled
                    sampled = await attempt.tokens.take()
            except PreemptedError:
                recorder.end_attempt(preempted="for memory")
            except InterruptedAttemptError as error:
                recorder.end_attempt(interrupted=str(error))
                await asyncio.sleep(retries.delay_s)
                retries.count(str(error), error.suspects, len(output) - before)
                recorder.on_failover(error.suspects, error.kind)
                log.warning("resuming a request: %s", error, extra=recorder.record.about())
            finally:
                recorder.end_attempt()
                attempt.close()
