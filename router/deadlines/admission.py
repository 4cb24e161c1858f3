"""The work that this router has admitted for a model, and whether more can meet its deadline."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from common.rpc.protocol import SchedulerStats, Stage
from common.scheduling.step_profile import StepProfile, prefill_budget_tokens, seconds
from common.scheduling.tenant import Priority
from router.cluster.groups import NodeGroup
from router.cluster.node import Node
from router.deadlines.forecast import LatencyModel, StageLoad
from router.deadlines.policy import Reservation, rejection_reason
from router.errors import RequestError

_REPORTED_AFTER_S = 0.06
_USUAL_LENGTH, _LENGTHS_KEPT, _LENGTHS_TRUSTED = 256, 200, 20


class AdmissionController:
    def __init__(self) -> None:
        self._reservations: set[Reservation] = set()
        self._lengths: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        self._usual_length = _USUAL_LENGTH

    def expected_length(self, max_tokens: int) -> int:
        """What 19 in 20 recent answers stayed within."""
        return min(max_tokens, self._usual_length)

    def note_length(self, tokens: int, was_cut: bool) -> None:
        if not was_cut or tokens > self._usual_length:
            self._lengths.append(tokens)
            usual = sorted(self._lengths)[len(self._lengths) * 19 // 20]
            self._usual_length = usual if len(self._lengths) >= _LENGTHS_TRUSTED else max(usual, _USUAL_LENGTH)

    @contextmanager
    def reserved(self, reservations: list[Reservation], group: NodeGroup) -> Iterator[None]:
        """For the sequences of one request. Raises a 429 if it has a deadline that it cannot meet."""
        self.check(reservations, group)
        self._reservations.update(reservations)
        try:
            yield
        finally:
            self._reservations.difference_update(reservations)

    def release(self, reservation: Reservation) -> None:
        self._reservations.discard(reservation)

    def check(self, new: list[Reservation], group: NodeGroup) -> None:
        priority, now_s = new[0].tenant.priority, time.monotonic()
        if new[0].due_s is None:
            return
        ahead = [reservation for reservation in self._reservations if reservation.tenant.priority >= priority]
        if reason := rejection_reason(self._latency_model(group, priority, ahead, new, now_s), ahead, new, now_s):
            # Not a 5xx: proxies take those for a broken server, and one client's deadlines would have it ejected.
            raise RequestError(f"the request was not started: {reason}", status=429, code="deadline_unmeetable")

    def _latency_model(
        self, group: NodeGroup, priority: Priority, ahead: list[Reservation], new: list[Reservation], now_s: float
    ) -> LatencyModel:
        encoders, prefill_nodes, decode_nodes = (list(group.nodes(stage).values()) for stage in Stage)
        reported_after_s = _REPORTED_AFTER_S + decode_nodes[0].status_period_s
        unreported = [each for each in ahead if now_s - each.reserved_s < reported_after_s]
        ttft_devices = {node.device_id for node in (*encoders, *prefill_nodes)}
        sharing = [node for node in decode_nodes if node.device_id in ttft_devices]

        rows = _backlog(encoders, priority) + sum(each.rows for each in unreported)
        prompt_tokens = sum(sum(node.status.stats.prompt_backlog[priority:]) for node in {*prefill_nodes, *sharing})
        prompt_tokens += sum(each.prompt_tokens for each in unreported)
        sequences = _backlog(decode_nodes, priority)
        less_urgent = _backlog(decode_nodes, Priority.BACKGROUND) - sequences

        length = fmean(each.prompt_tokens + each.output_tokens for each in (*ahead, *new))
        capacity = min(int(group.decode_kv_tokens / length), *(node.status.stats.max_batch for node in decode_nodes))
        return LatencyModel(
            StageLoad([node.status.stats.profile for node in encoders], rows),
            StageLoad([_prompt_profile(node.status.stats) for node in prefill_nodes], prompt_tokens),
            StageLoad([node.status.stats.profile for node in decode_nodes], less_urgent),
            max(1, capacity),
            foreign_sequences=max(0, sequences - len(ahead)),
            is_shared=bool(sharing),
        )


def _backlog(nodes: list[Node], least: Priority) -> int:
    return sum(sum(node.status.stats.backlog[least:]) for node in nodes)


def _prompt_profile(stats: SchedulerStats) -> StepProfile:
    """A worker with streams computes a prompt in small chunks, and each step gives every stream a token too."""
    streams = sum(stats.backlog[Priority.NORMAL :])
    if not streams or not stats.prompt_profile:
        return stats.prompt_profile
    budget = min(prefill_budget_tokens(stats.prompt_profile), stats.prompt_profile[-1][0])
    return [(budget, seconds(stats.prompt_profile, budget + streams))]
