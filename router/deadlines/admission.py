"""The work that this router has admitted for a model, and whether more can meet its deadline."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from common.rpc.protocol import Role
from common.scheduling.tenant import Priority
from router.cluster.groups import Team
from router.deadlines.forecast import Situation, Stage
from router.deadlines.policy import Booking, objection
from router.errors import RequestError

_REPORTED_AFTER_S = 0.06
_USUAL_LENGTH, _LENGTHS_KEPT, _LENGTHS_TRUSTED = 256, 200, 20


class Ledger:
    def __init__(self) -> None:
        self._bookings: set[Booking] = set()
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
    def booked(self, bookings: list[Booking], team: Team) -> Iterator[None]:
        """For the sequences of one request. Raises a 429 if it has a deadline that it cannot meet."""
        self.check(bookings, team)
        self._bookings.update(bookings)
        try:
            yield
        finally:
            self._bookings.difference_update(bookings)

    def strike(self, booking: Booking) -> None:
        self._bookings.discard(booking)

    def check(self, new: list[Booking], team: Team) -> None:
        priority, now_s = new[0].claim.priority, time.monotonic()
        if new[0].due_s is None:
            return
        ahead = [booking for booking in self._bookings if booking.claim.priority >= priority]
        if reason := objection(self._situation(team, priority, ahead, new, now_s), ahead, new, now_s):
            # Not a 5xx: proxies take those for a broken server, and one client's deadlines would have it ejected.
            raise RequestError(f"the request was not started: {reason}", status=429, code="deadline_unmeetable")

    def _situation(
        self, team: Team, priority: Priority, ahead: list[Booking], new: list[Booking], now_s: float
    ) -> Situation:
        def stage(role: Role, backlog: int) -> Stage:
            return Stage([node.status.outlook.pace for node in team.nodes[role].values()], backlog)

        tokens = fmean(booking.prompt_tokens + booking.output_tokens for booking in (*ahead, *new))
        decoders = team.nodes[Role.DECODE].values()
        reported_after_s = _REPORTED_AFTER_S + next(iter(decoders)).status_period_s
        unreported = [booking for booking in ahead if now_s - booking.booked_s < reported_after_s]
        capacity = min(int(team.decode_kv_tokens / tokens), *(node.status.outlook.max_batch for node in decoders))
        front = {node.seat for role in (Role.ENCODE, Role.PREFILL) for node in team.nodes[role].values()}
        lower = _backlog(team, Role.DECODE, Priority.BACKGROUND) - _backlog(team, Role.DECODE, priority)
        local = sum(sum(node.status.outlook.prompt_backlog[priority:]) for node in decoders if node.seat in front)
        prompts = _backlog(team, Role.PREFILL, priority) + local + sum(b.prompt_tokens for b in unreported)
        return Situation(
            stage(Role.ENCODE, _backlog(team, Role.ENCODE, priority) + sum(b.rows for b in unreported)),
            stage(Role.PREFILL, prompts),
            stage(Role.DECODE, lower),
            max(1, capacity),
            strangers=max(0, _backlog(team, Role.DECODE, priority) - len(ahead)),
            is_shared=any(node.seat in front for node in decoders),
        )


def _backlog(team: Team, role: Role, least: Priority) -> int:
    return sum(sum(node.status.outlook.backlog[least:]) for node in team.nodes[role].values())
