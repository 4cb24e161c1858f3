"""The work that this router has admitted for a model, and whether more can meet its deadline."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from common.rpc.protocol import Role
from common.scheduling.tenant import Priority
from router.cluster.groups import NodeGroup
from router.deadlines.forecast import LatencyModel, Stage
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
        def stage(role: Role, backlog: int) -> Stage:
            return Stage([node.status.stats.profile for node in group.nodes[role].values()], backlog)

        tokens = fmean(reservation.prompt_tokens + reservation.output_tokens for reservation in (*ahead, *new))
        decode_nodes = group.nodes[Role.DECODE].values()
        reported_after_s = _REPORTED_AFTER_S + next(iter(decode_nodes)).status_period_s
        unreported = [reservation for reservation in ahead if now_s - reservation.reserved_s < reported_after_s]
        capacity = min(int(group.decode_kv_tokens / tokens), *(node.status.stats.max_batch for node in decode_nodes))
        ttft_nodes = {node.device_id for role in (Role.ENCODE, Role.PREFILL) for node in group.nodes[role].values()}
        lower = _backlog(group, Role.DECODE, Priority.BACKGROUND) - _backlog(group, Role.DECODE, priority)
        local = sum(
            sum(node.status.stats.prompt_backlog[priority:]) for node in decode_nodes if node.device_id in ttft_nodes
        )
        prompts = _backlog(group, Role.PREFILL, priority) + local + sum(b.prompt_tokens for b in unreported)
        return LatencyModel(
            stage(Role.ENCODE, _backlog(group, Role.ENCODE, priority) + sum(b.rows for b in unreported)),
            stage(Role.PREFILL, prompts),
            stage(Role.DECODE, lower),
            max(1, capacity),
            foreign_sequences=max(0, _backlog(group, Role.DECODE, priority) - len(ahead)),
            is_shared=any(node.device_id in ttft_nodes for node in decode_nodes),
        )


def _backlog(group: NodeGroup, role: Role, least: Priority) -> int:
    return sum(sum(node.status.stats.backlog[least:]) for node in group.nodes[role].values())
