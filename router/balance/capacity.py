"""A queueing model: the share of requests that a layout keeps on target, and so the rate that it sustains.

Requests arrive at random. Each stage is a queue with several servers. A worker's steps take their fixed cost and a
cost for each stream and prompt token, and two busy nodes on one device each run at half speed.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from common.scheduling.cores import longest_paused_step_s
from common.scheduling.duty import Duty
from common.scheduling.step_cost import StepCost
from common.scheduling.step_profile import prefill_budget_tokens
from common.scheduling.traffic import ATTAINMENT, RequestClass, Targets, Traffic, total_rate
from router.balance.layout import Job, Layout

_HALF = 0.5
_PAUSING_STREAMS_SHARE = 0.2  # of a CPU beside a busy encoder. Half is their steps, and half is fitted to real cores.
_CHOICES = 7  # the nodes that placement looks at
_LEAST_SCALE, _MOST_SCALE, _PRECISION = 2**-12, 2**20, 1.005
_LENIENCY = 1.5


@dataclass(frozen=True)
class Costs:
    """Of one device."""

    row_s: float
    prompt: StepCost
    stream: StepCost
    handoff_s: float
    max_batch: int
    kv_tokens: int
    is_cpu: bool = False
    """There, streams pause for an encoder."""
    hands_over_kv: bool = True


class CapacityModel:
    def __init__(
        self,
        costs: Costs,
        traffic: Traffic,
        targets: Targets,
        backlog: tuple[float, float] = (0, 0),
        lenient_for: int | None = None,
    ) -> None:
        """`backlog` is more work for encode and prefill, as shares of the traffic's.

        With `lenient_for`, a target that so many idle devices would hardly meet is widened, so that the others count.
        """
        self.traffic, self.rate = traffic, total_rate(traffic)
        self.encode_s = costs.row_s * sum(each.rate * each.rows for each in traffic) * (1 + backlog[0])
        self.prompt_tokens = sum(each.rate * each.new_tokens for each in traffic) * (1 + backlog[1])
        weights = [each.rate * each.new_tokens for each in traffic]
        self.usual_tokens = fmean([each.new_tokens for each in traffic], weights)
        """Of the prompt that a busy prefill node is likely to be computing."""
        self.streamed_tokens = sum(each.rate * (each.output_tokens - 1) for each in traffic)
        held = sum(each.rate * each.output_tokens * (each.prompt_tokens + each.output_tokens / 2) for each in traffic)
        context = held / sum(each.rate * each.output_tokens for each in traffic)
        self.costs = costs = replace(costs, stream=costs.stream.with_context(context))
        self.most_streams = min(costs.max_batch, costs.kv_tokens / context)
        self.chunk_tokens = max(1, costs.prompt.largest)
        budget = prefill_budget_tokens([(self.chunk_tokens, costs.prompt.seconds(self.chunk_tokens))])
        self.budget_tokens = min(self.chunk_tokens, budget)
        self.gap_s = targets.gap_s
        self._ttft_s = [targets.first_token_s(each.has_media) for each in traffic]
        if lenient_for:
            self.gap_s = max(self.gap_s, _LENIENCY * costs.stream.seconds(1))
            least_s = (_LENIENCY * self.idle_ttft_s(each, lenient_for) for each in traffic)
            self._ttft_s = list(map(max, self._ttft_s, least_s))

    @property
    def stage_seconds(self) -> tuple[float, float, float]:
        """The device time that a second of the traffic takes in each stage, in the largest steps."""
        stream, fitting = self.costs.stream, self.streams_within(self.gap_s)
        streams = max(1, min(self.most_streams, fitting))
        prefill_s = self.prompt_tokens * self.costs.prompt.seconds(self.chunk_tokens) / self.chunk_tokens
        return self.encode_s, prefill_s, self.streamed_tokens * stream.seconds(streams) / streams

    def streams_within(self, step_s: float) -> float:
        spare_s, unit_s = step_s - self.costs.stream.fixed_s, self.costs.stream.unit_s
        return spare_s / unit_s if unit_s else math.copysign(math.inf, spare_s)

    def idle_ttft_s(self, request: RequestClass, encoders: float) -> float:
        return _overlapped(request, encoders, self._encode_alone_s(request, encoders), self.prefill_alone_s(request))

    def prefill_alone_s(self, request: RequestClass) -> float:
        cost = self.costs.prompt
        return math.ceil(request.new_tokens / self.chunk_tokens) * cost.fixed_s + request.new_tokens * cost.unit_s

    def sustains(self, layout: Layout, scale: float) -> bool:
        return self.attainment(layout, scale) >= ATTAINMENT

    def headroom(self, layout: Layout) -> float:
        """How many times the traffic it sustains."""
        low, high = _LEAST_SCALE, float(_MOST_SCALE)
        if not self.sustains(layout, low):
            return 0
        while high > _PRECISION * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.sustains(layout, middle) else (low, middle)
        return low

    def attainment(self, layout: Layout, scale: float = 1) -> float:
        """The share on target at so many times the traffic: of all requests, or of those with media if that is less."""
        workers = self._workers(layout, scale)
        if not workers:
            return 0
        encoders = sum(count for job, count in layout.items() if job.encodes)
        left = {worker.job: worker.left_to_encoder for worker in workers}
        speed = sum(count * left.get(job, 1) for job, count in layout.items() if job.encodes) / (encoders or 1)
        encoding = self._encode_queue(encoders, speed, scale)
        if encoding.load >= 1:
            return 0
        prefilling = [worker for worker in workers if worker.job.duty.prefills]
        decoding = [worker for worker in workers if worker.job.duty.decodes]
        smooth = sum(each.count * each.smooth_share() for each in decoding) / sum(each.count for each in decoding)
        good = {False: 0.0, True: 0.0}
        for request, target_s in zip(self.traffic, self._ttft_s, strict=True):
            encode_s, prompt = self._encode_alone_s(request, encoders) / (speed or 1), 0.0
            for worker in prefilling:
                prefill_s, queue = worker.prefill(request, sum(each.count for each in prefilling))
                slack_s = target_s - _overlapped(request, encoders, encode_s, prefill_s)
                timely = queue.within(slack_s) * (encoding.within(slack_s) if request.rows else 1)
                prompt += worker.count * worker.prompt_share * timely
            good[request.has_media] += request.rate * prompt * (smooth if request.output_tokens > 1 else 1)
        media_rate = total_rate(each for each in self.traffic if each.has_media)
        return min(sum(good.values()) / self.rate, good[True] / media_rate if media_rate else 1)

    def _workers(self, layout: Layout, scale: float) -> list["_Worker"]:
        """Empty if a stage has no device, or one cannot keep up. A device with other work too takes half as much."""
        encoding = _shares(layout, {job: 1 if job.duty is Duty.STANDBY else _HALF for job in layout if job.encodes})
        prefilling = _shares(layout, {job: _HALF if job.duty.decodes else 1 for job in layout if job.duty.prefills})
        decoding = _shares(layout, {job: 1 for job in layout if job.duty.decodes})
        if not prefilling or not decoding or (not encoding and any(each.has_media for each in self.traffic)):
            return []
        workers = [
            _Worker(self, job, count, scale, encoding.get(job, 0), prefilling.get(job, 0), decoding.get(job, 0))
            for job, count in layout.items()
            if job.duty is not Duty.STANDBY
        ]
        return workers if all(worker.keeps_up for worker in workers) else []

    def _encode_alone_s(self, request: RequestClass, encoders: float) -> float:
        """Its pieces spread over the encoders."""
        pieces = max(1, request.pieces)
        return self.costs.row_s * request.rows / pieces * _rounds(request, encoders)

    def _encode_queue(self, encoders: float, speed: float, scale: float) -> "_Queue":
        if not self.encode_s:
            return _Queue(0, 1, 0)
        rows = sum(each.rate * each.rows for each in self.traffic)
        residual_s = (
            sum(each.rate * each.rows * self._encode_alone_s(each, encoders) for each in self.traffic) / rows / 2
        )
        spread = sum(each.rate * each.rows * min(each.pieces, encoders) for each in self.traffic) / rows
        servers = min(_CHOICES, max(1, encoders / max(1, spread)))
        return _Queue(scale * self.encode_s / (encoders * speed), servers, residual_s / speed)


@dataclass(frozen=True)
class _Queue:
    load: float
    servers: float
    residual_s: float
    """What is left, on average, of the work in progress."""

    def within(self, wait_s: float) -> float:
        """The chance of no longer a wait. That of any wait is Sakasegawa's approximation."""
        if wait_s < 0 or not self.residual_s:
            return wait_s >= 0
        waits = math.pow(self.load, math.sqrt(2 * (self.servers + 1)) - 1)
        return 1 - waits * math.exp(-wait_s * self.servers * (1 - self.load) / self.residual_s)


class _Worker:
    """The language node of a device that gets these shares of each stage's work."""

    def __init__(
        self,
        model: CapacityModel,
        job: Job,
        count: float,
        scale: float,
        encode_share: float,
        prompt_share: float,
        stream_share: float,
    ) -> None:
        self.job, self.count, self.prompt_share = job, count, prompt_share
        self._model, self._scale, self._encode_share, self._stream_share = model, scale, encode_share, stream_share
        costs = model.costs
        self._encoding = min(1, scale * encode_share * model.encode_s)
        self._speed = max(_HALF, 1 - self._encoding)
        prompt_tokens, streamed = (
            scale * prompt_share * model.prompt_tokens,
            scale * stream_share * model.streamed_tokens,
        )
        prompts_s, streams_s = prompt_tokens * costs.prompt.unit_s, streamed * costs.stream.unit_s
        spare = self._speed - prompts_s - streams_s
        self.keeps_up = spare > 0
        if not self.keeps_up:
            return
        self._gap_s = max(costs.stream.fixed_s / spare, costs.stream.seconds(1) / self._speed)
        self._streams = streamed * self._gap_s
        self._streaming = min(1, self._streams)
        self._swing = math.sqrt(self._streams * (1 + streams_s / spare) / min(count, _CHOICES))
        beside_s = costs.stream.seconds(max(1, self._streams)) / model.budget_tokens
        step_share_s = self._streaming * beside_s + (1 - self._streaming) * costs.prompt.fixed_s / model.chunk_tokens
        self._token_s = (costs.prompt.unit_s + step_share_s) / self._speed
        self._prefill_load = prompt_tokens * self._token_s
        self.keeps_up = self._prefill_load < 1 and self._streams < model.most_streams
        steps_share = self._streaming * (_PAUSING_STREAMS_SHARE if costs.is_cpu else _HALF)
        if costs.is_cpu:  # nothing pauses during a prompt's steps, and one more step ends the pause before them
            prompt_steps = prompt_tokens / model.budget_tokens + (1 + _HALF) * scale * prompt_share * model.rate
            steps_share += self._streaming * prompt_steps * costs.stream.fixed_s
        self.left_to_encoder = max(_HALF, 1 - prompts_s - streams_s - steps_share)

    def prefill(self, request: RequestClass, servers: float) -> tuple[float, _Queue]:
        """Its time without the queue. A prompt that is much shorter than the others overtakes them."""
        model, tokens = self._model, request.new_tokens
        steps = math.ceil(tokens / model.budget_tokens) + _HALF
        beside_s = steps * model.costs.stream.seconds(max(1, self._streams)) + tokens * model.costs.prompt.unit_s
        own_s = (self._streaming * beside_s + (1 - self._streaming) * model.prefill_alone_s(request)) / self._speed
        ahead, load = model.usual_tokens, self._prefill_load
        if 4 * tokens < ahead:
            ahead = min(ahead, 2 * tokens + (model.budget_tokens if self._streaming > _HALF else model.chunk_tokens))
            load = min(load, _HALF)
        return own_s, _Queue(load, min(_CHOICES, max(1, servers)), ahead * self._token_s / 2)

    def smooth_share(self) -> float:
        """Of its streams, those that meet no step which takes too long."""
        model, costs = self._model, self._model.costs
        if not model.streamed_tokens:
            return 1
        life_s = self._gap_s * model.streamed_tokens / model.rate
        paused_step_s = longest_paused_step_s(model.gap_s) if costs.is_cpu else model.gap_s
        plain, smooth = self._fits(model.gap_s), 1.0
        if not plain:
            return 0
        for each in model.traffic:
            rate = self._scale * each.rate
            chunk_s = min(each.new_tokens, model.budget_tokens) * costs.prompt.unit_s
            prompts = rate * self.prompt_share * (life_s + each.new_tokens * self._token_s)
            beside_encoder = prompts * min(1, 2 * self._encoding + (each.rows > 0) * self._encode_share)
            encodes = (
                rate * min(1, each.pieces * self._encode_share) * life_s + 2 * self._encoding * each.rate / model.rate
            )
            for meetings, step_s in (
                (prompts, model.gap_s - chunk_s),
                (encodes, _HALF * paused_step_s),
                (beside_encoder, _HALF * model.gap_s - chunk_s),
            ):
                smooth = min(smooth, 1 + math.expm1(-meetings) * (1 - self._fits(step_s) / plain))
        if not self.job.duty.prefills:  # its first token here waits for the KV, and for the step in progress
            step_s = costs.stream.seconds(max(1, self._streams)) / self._speed
            smooth *= 1 - self._streaming * (1 - max(0, min(1, (model.gap_s - costs.handoff_s) / step_s - 1)))
        return plain * smooth

    def _fits(self, step_s: float) -> float:
        """The chance that a stream never has so many others beside it that their step takes longer."""
        most = min(self._model.most_streams, self._model.streams_within(step_s))
        if most < 1:
            return 0
        others = most - 1 + _HALF - self._streams - _HALF * self._swing  # over its life, it meets more than the mean
        return math.erfc(-others / (self._swing * math.sqrt(2))) / 2 if self._swing else 1


def _shares(layout: Layout, weights: dict[Job, float]) -> dict[Job, float]:
    """For one device with each job."""
    total = sum(layout[job] * weight for job, weight in weights.items())
    return {job: weight / total for job, weight in weights.items()}


def _rounds(request: RequestClass, encoders: float) -> float:
    return (
        math.ceil(round(max(1, request.pieces)) / encoders)
        if encoders >= 1
        else max(1, request.pieces) / (encoders or 1)
    )


def _overlapped(request: RequestClass, encoders: float, encode_s: float, prefill_s: float) -> float:
    """Prefill begins when the first pieces are encoded."""
    rounds = _rounds(request, encoders)
    return max(encode_s + prefill_s / rounds, encode_s / rounds + prefill_s)
