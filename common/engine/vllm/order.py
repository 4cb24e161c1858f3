"""Triptych's priorities and fair shares, imposed on vLLM's scheduler by arranging its queues before each step.

The rules are those of `common/scheduling/`, which the torch engine's scheduler applies too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from common.engine.interface import Report, StepLimits
from common.engine.vllm.job import Job
from common.engine.vllm.kv_layout import KvLayout
from common.scheduling.aging import PriorityAging, step_tokens
from common.scheduling.duty import Duty
from common.scheduling.fair_queue import FairQueue
from common.scheduling.memory import can_all_finish, gives_way_to_prompt, preemption_order
from common.scheduling.tenant import Priority


class QueueOrder:
    def __init__(self, scheduler: Any) -> None:
        self.limits = StepLimits(0)
        self.chunk_tokens: int = scheduler.max_num_scheduled_tokens
        self.jobs: dict[Any, Job] = {}
        """By vLLM's request."""
        self.prompts: set[Any] = set()
        """The requests that had prompt tokens to compute when the last step was arranged."""
        self.must_retry = False
        """Whether the last step was kept for a priority that turned out to have nothing to compute."""
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        groups = scheduler.kv_cache_config.kv_cache_groups
        self.layout = KvLayout(scheduler.vllm_config, groups, self._pool.get_num_free_blocks())
        self._blocks = self.layout.blocks
        self._adapter_slots: int = scheduler.lora_config.max_loras if scheduler.lora_config else 0
        self._queue = FairQueue[Any]()
        self.parked: set[Any] = set()
        """They await an embedding, and leave vLLM's queue at the next step."""
        self._aging = PriorityAging()

    @property
    def longest_run(self) -> int | None:
        """Of an image's rows, if no chunk may end inside one."""
        return self.chunk_tokens if self._scheduler.scheduler_config.disable_chunked_mm_input else None

    def add(self, request: Any, job: Job) -> None:
        self._queue.add(request, job.tenant, job.cost, job.arrival_ns)
        self.jobs[request] = job

    def park(self, request: Any) -> None:
        self.parked.add(request)
        self._queue.suspend(request)

    def wake(self, request: Any) -> None:
        if request in self.parked:
            self.parked.remove(request)
            self._queue.requeue(request)
            if request not in self._scheduler.waiting:
                self._scheduler.waiting.append(request)

    def can_begin(self, request: Any) -> bool:
        """Whether a further request would get a place and blocks, after all that wait for them."""
        waiting = [each for each in (*self._scheduler.waiting, request) if each not in self.parked]
        blocks = sum(self._blocks(each.num_tokens + 1) for each in waiting) + len(self._scheduler.running)
        has_places = len(waiting) <= self._free_places and self._adapters_fit([*self._holders, *waiting])
        return has_places and blocks <= self._pool.get_num_free_blocks()

    def priority(self, request: Any) -> Priority:
        return self.jobs[request].tenant.priority

    @contextmanager
    def arranged(self, report: Report) -> Iterator[None]:
        """Around vLLM's `schedule`. Reports who was admitted, and who must make room for a more urgent request."""
        scheduler = self._scheduler
        self._forget_finished()
        report.preempted += [int(request.request_id) for request in self._evict()]
        unfinished = [request for request in self.jobs if request not in self.parked and not request.is_finished()]
        self.prompts = {request for request in unfinished if self._has_prompt_left(request)}
        streams = [request for request in unfinished if request not in self.prompts]
        present = set(map(self.priority, self.prompts))
        served = {self._aging.choose(present)} if len(present) > 1 and not self.must_retry else present
        prompts = {request: request.num_computed_tokens for request in self.prompts if self.priority(request) in served}
        may_run = {*streams, *prompts} - self._queue.evicted
        self._limit_drafts()
        self._arrange_running(may_run)
        hidden = self._arrange_waiting(may_run)
        with self._budgeted(streams, list(prompts), min(served, default=Priority.NORMAL)):
            yield
        has_moved = any(request.num_computed_tokens > computed for request, computed in prompts.items())
        self.must_retry = served < present and not has_moved
        if served < present:
            self._aging.note(min(served), present)
        holders = set(self._holders)
        for request in [request for request in self._queue.waiting if request in holders]:
            self._queue.admit(request)
            if not request.num_preemptions:
                report.admitted[int(request.request_id)] = request.prefill_stats.num_local_cached_tokens
        scheduler.waiting.extend(hidden)

    def _evict(self) -> list[Any]:
        head = self._queue.next()
        if head is None:
            return []
        most_urgent = self.priority(self._queue.waiting[0])

        def gives_way(request: Any) -> bool:
            return gives_way_to_prompt(self.priority(request), not self._has_prompt_left(request), most_urgent)

        return self._queue.evict(head, gives_way, self._has_room)

    def _forget_finished(self) -> None:
        for request, job in list(self.jobs.items()):
            holds_kv = job.duty is Duty.PREFILL and request.request_id in self._scheduler.requests
            if request.is_finished() and not holds_kv:
                self._queue.remove(request)
                self.parked.discard(request)
                del self.jobs[request]

    def _has_prompt_left(self, request: Any) -> bool:
        return self.jobs[request].duty.prefills and request.num_computed_tokens < request.num_prompt_tokens

    @contextmanager
    def _budgeted(self, streams: list[Any], prompts: list[Any], priority: Priority) -> Iterator[None]:
        """Every stream gets a token, and the prompts share a budget."""
        scheduler, budget = self._scheduler, self.chunk_tokens
        most_tokens = scheduler.max_num_scheduled_tokens
        if any(request.num_output_tokens and self.priority(request) is not Priority.BACKGROUND for request in streams):
            budget = min(budget, self.limits.prefill_budget)
        least = max(map(self._least_chunk, prompts), default=1)
        budget = max(least, step_tokens(budget, priority))
        stream_tokens = sum(1 + len(request.spec_token_ids) for request in streams)
        scheduler.max_num_scheduled_tokens = min(most_tokens, stream_tokens + budget)
        # vLLM comes to waiting requests only after the running prompts, which must leave them tokens.
        under_way = [request for request in prompts if scheduler.can_go_on(request)]
        has_shorter = self._is_shorter_next(under_way)
        share = max(least, budget // max(1, len(under_way) + has_shorter))
        scheduler.scheduler_config.long_prefill_token_threshold = share if streams or has_shorter else 0
        yield
        scheduler.max_num_scheduled_tokens = most_tokens

    def _least_chunk(self, request: Any) -> int:
        """With fewer tokens, a prompt would never get past an image that may not be split."""
        places = (feature.mm_position for feature in request.mm_features if self.longest_run)
        return max(
            (each.length for each in places if each.offset + each.length > request.num_computed_tokens), default=1
        )

    def _is_shorter_next(self, under_way: list[Any]) -> bool:
        """Whether the first waiting prompt has less to compute than a running one, and so should not wait for it."""
        first = next((request for request in self._scheduler.waiting if request in self.prompts), None)
        if first is None or not under_way:
            return False
        left = first.num_prompt_tokens - self._scheduler.kv_cache_manager.get_computed_blocks(first)[1]
        return any(left < request.num_prompt_tokens - request.num_computed_tokens for request in under_way)

    def _limit_drafts(self) -> None:
        """A grammar cannot take a token back, and a protected stream may grow only by the blocks that it is granted."""
        for request in [request for request in self._scheduler.running if request.spec_token_ids]:
            if self.jobs[request].sampling.grammar:
                request.spec_token_ids = []
            elif self._is_protected(request):
                request.spec_token_ids = request.spec_token_ids[: self.layout.spare_tokens(request.num_tokens)]

    def _arrange_running(self, may_run: set[Any]) -> None:
        """vLLM serves them from the front, and preempts from the back. Within a priority, prompts are at the back."""
        scheduler = self._scheduler
        streams = [request for request in scheduler.running if request not in self.prompts]
        prompts = [request for request in scheduler.running if request in self.prompts]
        streams.sort(key=lambda request: request.arrival_time)
        streams = preemption_order(streams, lambda request: self.jobs[request].tenant)
        prompts.sort(key=self._queue.rank)
        scheduler.running[:] = sorted(streams + prompts, key=self.priority, reverse=True)
        victims = len(prompts) + sum(not self._is_protected(request) for request in streams)
        spare, grown = self._pool.get_num_free_blocks() + victims * self.layout.new_blocks(0, 1), dict[Any, int]()
        for request in scheduler.running:
            runs = request in may_run
            taken = 0 if request in self.prompts else self.layout.new_blocks(request.num_computed_tokens, 1)
            if runs and taken and self._is_protected(request):
                blocks = self._blocks(request.num_computed_tokens + 1)
                if runs := spare >= taken and self._is_safe(grown | {request: blocks}):
                    spare, grown[request] = spare - taken, blocks
            if not runs:
                request.next_decode_eligible_step = scheduler.current_step + 2  # that is: not in the coming step

    def _arrange_waiting(self, may_run: set[Any]) -> list[Any]:
        """Returns those that vLLM is not to see in this step."""
        scheduler, first = self._scheduler, self._queue.next()
        waiting = [request for request in scheduler.waiting if request not in self.parked]
        waiting.sort(key=lambda request: (request is not first, self._queue.rank(request)))
        shown = list(self._safe_to_admit([request for request in waiting if request in may_run]))
        scheduler.waiting.clear()
        scheduler.waiting.extend(shown)
        return list(set(waiting) - set(shown))

    def _safe_to_admit(self, waiting: list[Any]) -> Iterator[Any]:
        """Interactive requests that have to wait for other Interactive ones do not hold up the rest.

        One whose adapter has no slot holds up all later ones with an adapter, or it might never get one.
        """
        grown, is_safe, places = dict[Any, int](), True, self._free_places
        adapters = _adapters(self._holders)
        for request in waiting:
            if request.lora_request:
                adapters.add(request.lora_request.lora_int_id)
                if len(adapters) > self._adapter_slots:
                    continue
            if self._is_protected(request):
                grown[request] = self._blocks(request.num_tokens)
                if not (is_safe := is_safe and self._is_safe(grown)):
                    continue
            if self.jobs[request].duty is Duty.DECODE:  # vLLM would fill its pool with the KV of more than can run
                places -= 1
                if places < 0:
                    continue
            yield request

    @property
    def _holders(self) -> list[Any]:
        return [*self._scheduler.running, *self._scheduler.kv_holding_waiting]

    @property
    def _free_places(self) -> int:
        return int(self._scheduler.max_num_active_reqs) - len(self._holders)

    def _adapters_fit(self, requests: Iterable[Any]) -> bool:
        """vLLM counts only those of one step's requests, and would fail when the others run again."""
        return len(_adapters(requests)) <= self._adapter_slots

    def _has_room(self, urgent: Any, leaving: list[Any]) -> bool:
        free = self._pool.get_num_free_blocks() + sum(self._blocks(each.num_computed_tokens) for each in leaving)
        has_slot = self._adapters_fit({urgent, *self._holders} - set(leaving))
        return has_slot and self._free_places + len(leaving) > 0 and self._blocks(urgent.num_tokens) <= free

    def _is_safe(self, grown: dict[Any, int]) -> bool:
        holders = self._holders
        # vLLM gives a prompt its blocks chunk by chunk, and nothing checks that growth. So it counts as whole.
        held = {each: self._blocks(max(each.num_computed_tokens, each.num_prompt_tokens)) for each in holders} | grown
        demands = [
            (self._blocks(request.num_prompt_tokens + request.max_tokens - 1) - count, count)
            for request, count in held.items()
            if self._is_protected(request)
        ]
        return can_all_finish(self.layout.pool_blocks, demands)

    def _is_protected(self, request: Any) -> bool:
        """Whether it will grow in this pool, and may not be preempted once it streams."""
        return self.priority(request) is Priority.INTERACTIVE and self.jobs[request].duty.decodes


def _adapters(requests: Iterable[Any]) -> set[int]:
    return {request.lora_request.lora_int_id for request in requests if request.lora_request}
