"""vLLM's scheduler, taught to wait for our embeddings and for the confirmation of KV.

Each of vLLM's private names that we rely on for scheduling is in this file or in `order.py`.
`private_names.py` checks them at start.
"""

import time
from dataclasses import dataclass, field
from socket import socket
from typing import Any, ClassVar

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from common.engine.interface import Step
from common.engine.vllm.job import CoreReport, Rows
from common.engine.vllm.order import QueueOrder
from common.engine.vllm.private_names import check_scheduler
from common.engine.vllm.rank import Embeddings
from common.scheduling.duty import Duty


@dataclass
class _Arrivals:
    """Of a request that takes embeddings."""

    runs: dict[int, Rows] = field(default_factory=dict)
    """Those that have landed, by their first position."""
    parked_at: int = 0
    overlaps: bool = True
    """As in `Sequence`."""


class HandoffScheduler(Scheduler):
    side_channel: ClassVar[socket]
    """Holds the connector's port until now: vLLM would hang if it were taken."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        check_scheduler(self)
        self.news = CoreReport()
        self.order = QueueOrder(self)
        self.arrivals: dict[str, _Arrivals] = {}
        self.unconfirmed: set[str] = set()
        self._ending_leases: set[str] = set()
        self._abandoned: list[str] = []
        if self.num_spec_tokens and not self.dynamic_sd_lookup:
            # Without such a table, vLLM pads a first step with false drafts, which take blocks.
            self.dynamic_sd_lookup: list[int] = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        with self.side_channel:
            if self.connector:
                self._fit_connector(self.connector.connector_scheduler)

    def _fit_connector(self, connector: Any) -> None:
        """Decode's prompt ends with the token that prefill sampled, which has no KV yet. So prefill computes all of
        its own, also for a recurrent state, where vLLM would leave the last token to decode.
        """
        connector._get_remote_prefill_token_count = lambda tokens: tokens - 1
        connector._truncate_request_for_prefill = lambda request: None
        # vLLM's variable for the port is part of the key of its compile cache.
        connector.side_channel_port = self.side_channel.getsockname()[1]

    def expect_embeddings(self, request_id: str) -> None:
        """Its pieces are asked for at once, even if other requests keep vLLM from looking at it."""
        request, self.arrivals[request_id] = self.requests[request_id], _Arrivals()
        self._ec_transfer_pending(request, self.kv_cache_manager.get_computed_blocks(request)[1])

    def land(self, request_id: str, runs: dict[int, Rows]) -> None:
        self.arrivals[request_id].runs |= runs
        if request := self.requests.get(request_id):
            self.order.wake(request)

    def end_lease(self, request_id: str) -> None:
        """Free the blocks that a finished prompt holds for decode. Aborting the request would not."""
        self._ending_leases.add(request_id)

    def take_abandoned(self) -> list[str]:
        """Preempted streams. They must be aborted, or vLLM would compute them again without their embeddings."""
        abandoned, self._abandoned = self._abandoned, []
        return abandoned

    def can_go_on(self, request: Any) -> bool:
        """Whether it is running, and no embedding holds it up."""
        computed = request.num_computed_tokens
        return bool(request.status == RequestStatus.RUNNING and self._computable(request, computed) > computed)

    @property
    def must_poll(self) -> bool:
        is_reading = any(
            job.duty is Duty.DECODE
            and request.request_id in self.requests
            and request.status != RequestStatus.RUNNING
            and request.request_id not in self.finished_recving_kv_req_ids
            for request, job in self.order.jobs.items()
        )
        is_ending = self.finished_req_ids or self._ending_leases & self.requests.keys()
        return bool(is_reading or is_ending or self.order.must_retry)

    def schedule(self, *arguments: Any) -> Any:
        self._ending_leases &= self.requests.keys()
        for request_id in self._ending_leases:
            self.connector.connector_scheduler._reqs_need_send[request_id] = time.perf_counter()
        self._embeddings = Embeddings()
        self._park_stalled()
        with self.order.arranged(self.news.report):
            output = super().schedule(*arguments)
        output.ec_connector_metadata = self._embeddings
        for request_id, tokens in output.num_scheduled_tokens.items():
            self._note_scheduled(self.requests[request_id], tokens)
        return output

    def make_spec_decoding_stats(self, *_: Any, num_draft_tokens: int, num_accepted_tokens: int, **__: Any) -> None:
        self.news.report.counts.update(drafts=num_draft_tokens, drafts_accepted=num_accepted_tokens)

    def _park_stalled(self) -> None:
        """A prompt that has come to a missing embedding leaves its blocks to the prefix cache until that arrives."""
        for request in [each for each in self.running if each.request_id in self.arrivals]:
            if request.num_computed_tokens < request.num_prompt_tokens and not self.can_go_on(request):
                self.arrivals[request.request_id].parked_at = request.num_computed_tokens
                self.running.remove(request)
                super()._preempt_request(request, time.monotonic())
                self.order.park(request)

    def _note_scheduled(self, request: Any, tokens: int) -> None:
        self.news.report.step = step = self.news.report.step or Step()
        attempt = int(request.request_id)
        if request in self.order.prompts:
            step.prompts[attempt] = tokens
            self.news.computed[attempt] = request.num_computed_tokens
        else:
            step.streams.append(attempt)

    def _computable(self, request: Any, computed: int) -> int:
        """The position up to which it can be computed. Before a missing embedding, that is the end of a block."""
        arrivals = self.arrivals.get(request.request_id)
        for feature in request.mm_features:
            place = feature.mm_position
            if place.offset + place.length > computed and not (arrivals and place.offset in arrivals.runs):
                attempt = int(request.request_id)
                self.news.stalled[attempt] = min(computed, self.news.stalled.get(attempt, computed))
                if arrivals is None or not arrivals.overlaps:  # the first also lacks the positions before its media
                    return computed
                return self._chunk_end(request, computed, place.offset, self.block_size)
        return int(self.max_model_len)

    def _chunk_end(self, request: Any, start: int, limit: int, multiple: int = 1) -> int:
        """The last position up to `limit` at which a chunk may end. Attention both ways needs an image in one."""
        end = limit // multiple * multiple
        for feature in reversed(request.mm_features if self.order.longest_run else ()):
            place = feature.mm_position
            if place.offset < end < place.offset + place.length:
                end = place.offset // multiple * multiple
        return max(start, end)

    def _get_local_prefix_cache_hit(self, request: Any) -> tuple[Any, int, int, bool]:
        """With all KV cached but not the recurrent state, decode would read nothing and compute the prompt again."""
        blocks, tokens, shared_tokens, lacks_state = super()._get_local_prefix_cache_hit(request)
        if lacks_state and tokens == request.num_tokens - 1:
            blocks, tokens, shared_tokens = self.kv_cache_manager.get_computed_blocks(request)
            lacks_state = False
        return blocks, tokens, shared_tokens, lacks_state

    def _ec_transfer_pending(self, request: Any, num_computed_tokens: int) -> bool:
        arrivals = self.arrivals.get(request.request_id)
        if arrivals and num_computed_tokens < arrivals.parked_at:
            arrivals.overlaps = False
        is_pending = self._computable(request, num_computed_tokens) <= num_computed_tokens
        if arrivals and is_pending:
            self.order.park(request)
        return is_pending

    def _try_schedule_encoder_inputs(
        self, request: Any, start: int, count: int, budget: int, shift_computed_tokens: int = 0
    ) -> tuple[list[int], int, int, list[int], list[int]]:
        """Stop before the first missing piece. vLLM's encoder and its cache of embeddings are never involved."""
        end = self._chunk_end(request, start, min(start + count, self._computable(request, start)))
        for feature in request.mm_features:
            place = feature.mm_position
            if max(start, place.offset) < min(end, place.offset + place.length):
                self._embeddings.by_key[feature.identifier] = self.arrivals[request.request_id].runs[place.offset]
        return [], end - start, budget, [], []

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """KV is neither used nor cached until prefill has confirmed that it still held the blocks."""
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS and request.request_id in self.unconfirmed:
            return False
        return bool(super()._handle_blocked_waiting_request(request))

    def _update_from_kv_xfer_finished(self, output: Any) -> None:
        # A peer names what it has read, and vLLM asserts that this is a finished prompt.
        output.finished_sending = {
            id_ for id_ in output.finished_sending or () if id_ in self.requests and self.requests[id_].is_finished()
        }
        super()._update_from_kv_xfer_finished(output)
        arrived = self.finished_recving_kv_req_ids & set(output.finished_recving or ())
        self.news.received.update(map(int, arrived - self.failed_recving_kv_req_ids))

    def _preempt_request(self, request: Any, *arguments: Any, **options: Any) -> None:
        super()._preempt_request(request, *arguments, **options)
        if request not in self.order.prompts:  # which still has its embeddings, and goes on by itself
            self._abandoned.append(request.request_id)
            self.news.report.preempted.append(int(request.request_id))


class AsyncHandoffScheduler(HandoffScheduler, AsyncScheduler):
    pass
