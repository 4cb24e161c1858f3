"""vLLM's scheduler, taught to wait for our embeddings and for the confirmation of KV.

Each of vLLM's private names that we rely on for scheduling is in this file or in `order.py`.
"""

import time
from socket import socket
from typing import Any, ClassVar

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from common.engine.vllm.job import Report
from common.engine.vllm.order import QueueOrder
from common.engine.vllm.rank import Embeddings


class HandoffScheduler(Scheduler):
    side_channel: ClassVar[socket]
    """Holds the connector's port until now: vLLM would hang if it were taken."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.report = Report()
        self.order = QueueOrder(self)
        self.pages: dict[str, dict[int, list[int]]] = {}
        """For each request, where the embeddings of its pieces have landed."""
        self.unconfirmed: set[str] = set()
        self._ending_leases: set[str] = set()
        # The prompt on decode ends with the token that prefill sampled, which has no KV yet.
        self.connector.connector_scheduler._get_remote_prefill_token_count = lambda tokens: tokens - 1
        with self.side_channel:  # vLLM's variable for the port is part of the key of its compile cache
            self.connector.connector_scheduler.side_channel_port = self.side_channel.getsockname()[1]

    def end_lease(self, request_id: str) -> None:
        """Free the blocks that a finished prompt holds for decode. Aborting the request would not."""
        self._ending_leases.add(request_id)

    @property
    def must_poll(self) -> bool:
        is_reading = (
            request.status != RequestStatus.RUNNING and request_id not in self.finished_recving_kv_req_ids
            for request_id, request in self.requests.items()
        )
        is_consumer = self.vllm_config.kv_transfer_config.is_kv_consumer
        return bool(self.finished_req_ids or self.order.must_retry or self._ending_leases & self.requests.keys()) or (
            is_consumer and any(is_reading)
        )

    def schedule(self, *arguments: Any) -> Any:
        self._ending_leases &= self.requests.keys()
        for request_id in self._ending_leases:
            self.connector.connector_scheduler._reqs_need_send[request_id] = time.perf_counter()
        self._embeddings = Embeddings()
        with self.order.arranged() as evicted:
            output = super().schedule(*arguments)
        self.report.evicted += evicted
        self.report.priority = self.order.top(list(output.num_scheduled_tokens))
        output.ec_connector_metadata = self._embeddings
        self.report.tokens_computed += output.total_num_scheduled_tokens
        self.report.scheduled |= {int(id_): tokens for id_, tokens in output.num_scheduled_tokens.items()}
        return output

    def _computable(self, request: Any, computed: int) -> int:
        """The position before which no embedding is missing."""
        landed = self.pages.get(request.request_id, {})
        for index, feature in enumerate(request.mm_features):
            place = feature.mm_position
            if place.offset + place.length > computed and index not in landed:
                attempt = int(request.request_id)
                self.report.stalled[attempt] = min(computed, self.report.stalled.get(attempt, computed))
                is_decode = self.vllm_config.kv_transfer_config.is_kv_consumer
                return computed if is_decode else int(place.offset)  # decode lacks the positions before media
        return int(self.max_model_len)

    def _ec_transfer_pending(self, request: Any, num_computed_tokens: int) -> bool:
        return self._computable(request, num_computed_tokens) <= num_computed_tokens

    def _try_schedule_encoder_inputs(
        self, request: Any, start: int, count: int, budget: int, shift_computed_tokens: int = 0
    ) -> tuple[list[int], int, int, list[int], list[int]]:
        """Stop before the first missing piece. vLLM's encoder and its cache of embeddings are never involved."""
        count = max(0, min(count, self._computable(request, start) - start))
        for index, pages in self.pages.get(request.request_id, {}).items():
            feature = request.mm_features[index]
            place = feature.mm_position
            if place.offset < start + count and start < place.offset + place.length:
                self._embeddings.by_key[feature.identifier] = pages, place.length
        return [], count, budget, [], []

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
        self.report.received += map(int, arrived - self.failed_recving_kv_req_ids)

    def _preempt_request(self, request: Any, *arguments: Any, **options: Any) -> None:
        super()._preempt_request(request, *arguments, **options)
        self.report.preempted.append(int(request.request_id))


class AsyncHandoffScheduler(HandoffScheduler, AsyncScheduler):
    pass
