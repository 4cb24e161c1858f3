"""Triptych's priorities and fair shares, imposed on vLLM's scheduler by arranging its queues before each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from common.rpc.protocol import Generation
from common.scheduling.aging import PriorityAging, step_tokens
from common.scheduling.fair_queue import FairQueue
from common.scheduling.memory import can_all_finish, preemption_order
from common.scheduling.step_profile import MOST_PROMPT_TOKENS
from common.scheduling.tenant import Priority, Tenant


class QueueOrder:
    def __init__(self, scheduler: Any) -> None:
        self.least = Priority.BACKGROUND
        self.prefill_budget = 0
        """On decode, the prompt tokens that a step may have beside streams."""
        self.must_retry = False
        """Whether the last step was kept for a priority that turned out to have nothing to compute."""
        self._scheduler = scheduler
        self._is_decode: bool = scheduler.vllm_config.kv_transfer_config.is_kv_consumer
        self._pool = scheduler.kv_cache_manager.block_pool
        self._total: int = self._pool.get_num_free_blocks()
        self._queue = FairQueue[Any]()
        self._tenants: dict[Any, Tenant] = {}
        self._aging = PriorityAging()

    def add(self, request: Any, work: Generation) -> None:
        cost = 0 if work.is_resumed else request.num_tokens + request.max_tokens
        self._queue.add(request, work.tenant, cost, work.arrival_ns)
        self._tenants[request] = work.tenant

    def can_begin(self, request: Any) -> bool:
        """Whether a further request would get a place and blocks, after all that wait for them."""
        waiting = [*self._scheduler.waiting, request]
        blocks = sum(self._blocks(each.num_tokens + 1) for each in waiting) + len(self._scheduler.running)
        return len(waiting) <= self._free_places and blocks <= self._pool.get_num_free_blocks()

    def top(self, request_ids: list[str]) -> Priority:
        requests = self._scheduler.requests
        return max((self._tenants[requests[id_]].priority for id_ in request_ids), default=Priority.BACKGROUND)

    @contextmanager
    def arranged(self) -> Iterator[list[int]]:
        """Around vLLM's `schedule`. Gives the attempts that must make room for an Interactive one."""
        scheduler, queue = self._scheduler, self._queue
        for request in [request for request in self._tenants if request.is_finished()]:
            if self._is_decode or request.request_id not in scheduler.requests:  # else it holds its KV for decode
                queue.remove(request)
                del self._tenants[request]
        evicted = [int(request.request_id) for request in queue.evict(self._has_room)]
        unfinished = {tenant.priority for request, tenant in self._tenants.items() if not request.is_finished()}
        present = {priority for priority in unfinished if priority >= self.least}
        served = set(Priority) if self._is_decode and present else present
        if len(present) > 1 and not self._is_decode and not self.must_retry:
            served = {self._aging.choose(present)}
        self._arrange_running(served)
        hidden = self._arrange_waiting(served)
        before = {request: request.num_computed_tokens for request in self._tenants}
        chunk_tokens = scheduler.max_num_scheduled_tokens
        if served and not self._is_decode:
            scheduler.max_num_scheduled_tokens = step_tokens(chunk_tokens, min(served))
        elif self._is_decode:
            scheduler.scheduler_config.long_prefill_token_threshold = self._prompt_share()
        yield evicted
        scheduler.max_num_scheduled_tokens = chunk_tokens
        moved = {self._priority(request) for request, count in before.items() if request.num_computed_tokens > count}
        self.must_retry = served < present and not moved
        if served < present:
            self._aging.note(min(served), present)
        holders = {*scheduler.running, *scheduler.kv_holding_waiting}
        for request in [request for request in queue.waiting if request in holders]:
            queue.admit(request)
        scheduler.waiting.extend(hidden)

    def _prompt_share(self) -> int:
        """The most tokens that one prompt gets in a decode node's step. Every stream keeps its own."""
        unfinished = [request for request in self._tenants if not request.is_finished()]
        prompts = sum(not request.num_output_tokens and not request.kv_transfer_params for request in unfinished)
        streams = (self._priority(request) for request in unfinished if request.num_output_tokens)
        has_streams = any(priority is not Priority.BACKGROUND for priority in streams)
        return max(1, (self.prefill_budget if has_streams else MOST_PROMPT_TOKENS) // max(1, prompts))

    def _arrange_running(self, served: set[Priority]) -> None:
        """vLLM serves them from the front, and preempts from the back."""
        scheduler = self._scheduler
        if self._is_decode:
            oldest_first = sorted(scheduler.running, key=lambda request: request.arrival_time)
            scheduler.running[:] = preemption_order(oldest_first, self._tenants.__getitem__)
        else:
            scheduler.running.sort(key=self._queue.rank)
        victims = sum(self._priority(request) is not Priority.INTERACTIVE for request in scheduler.running)
        spare, grown = self._pool.get_num_free_blocks() + victims, dict[Any, int]()
        for request in scheduler.running:
            may_run = self._priority(request) in served and request not in self._queue.evicted
            is_growing = request.num_computed_tokens % scheduler.block_size == 0
            if may_run and self._is_decode and is_growing and self._priority(request) is Priority.INTERACTIVE:
                blocks = self._blocks(request.num_computed_tokens + 1)
                if may_run := spare > 0 and self._is_safe(grown | {request: blocks}):
                    spare, grown[request] = spare - 1, blocks
            if not may_run:
                request.next_decode_eligible_step = scheduler.current_step + 2  # that is: not in the coming step

    def _arrange_waiting(self, served: set[Priority]) -> list[Any]:
        """Returns those that vLLM is not to see in this step."""
        scheduler, first = self._scheduler, self._queue.next()
        waiting = sorted(scheduler.waiting, key=lambda request: (request is not first, self._queue.rank(request)))
        shown = [request for request in waiting if self._priority(request) in served]
        if self._is_decode:  # vLLM would fill its pool with the KV of more than can run
            shown = list(islice(self._safe_to_admit(shown), max(0, self._free_places)))
        scheduler.waiting.clear()
        scheduler.waiting.extend(shown)
        return list(set(waiting) - set(shown))

    def _safe_to_admit(self, waiting: list[Any]) -> Iterator[Any]:
        """Interactive requests that have to wait for other Interactive ones do not hold up the rest."""
        grown, is_safe = dict[Any, int](), True
        for request in waiting:
            if self._priority(request) is not Priority.INTERACTIVE:
                yield request
            elif is_safe:
                grown[request] = self._blocks(request.num_tokens)
                if is_safe := self._is_safe(grown):
                    yield request

    @property
    def _free_places(self) -> int:
        scheduler = self._scheduler
        return int(scheduler.max_num_active_reqs) - len(scheduler.running) - len(scheduler.kv_holding_waiting)

    def _has_room(self, urgent: Any, leaving: list[Any]) -> bool:
        free = self._pool.get_num_free_blocks() + sum(self._blocks(each.num_computed_tokens) for each in leaving)
        return self._free_places + len(leaving) > 0 and self._blocks(urgent.num_tokens) <= free

    def _is_safe(self, grown: dict[Any, int]) -> bool:
        holders = (*self._scheduler.running, *self._scheduler.kv_holding_waiting)
        held = {request: self._blocks(request.num_computed_tokens) for request in holders} | grown
        demands = [
            (self._blocks(request.num_prompt_tokens + request.max_tokens - 1) - count, count)
            for request, count in held.items()
            if self._priority(request) is Priority.INTERACTIVE
        ]
        return can_all_finish(self._total, demands)

    def _priority(self, request: Any) -> Priority:
        return self._tenants[request].priority

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // int(self._scheduler.block_size))
