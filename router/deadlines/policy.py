"""Whether a request may start: it must meet its deadline, and leave those of admitted requests intact."""

import time
from dataclasses import dataclass, field

from common.scheduling.tenant import Tenant
from router.deadlines.forecast import LatencyModel

_MARGIN = 1.15
_LEAST_MARGIN = 1.05  # down to this, delays that are slight by themselves may add up
_SLIGHT_SHARE = 0.01
_HOPELESS = 2  # times the time that is left. Refusing others does not save such a request.


@dataclass(eq=False)
class Reservation:
    """One sequence's part in the forecast."""

    tenant: Tenant
    due_s: float | None
    rows: int
    prompt_tokens: int
    """Like `rows`, without what the nodes have probably cached."""
    output_tokens: int
    produced: int = 0
    reserved_s: float = field(default_factory=time.monotonic)

    @property
    def remaining(self) -> int:
        return max(1, self.output_tokens - self.produced)


def rejection_reason(
    latency: LatencyModel, ahead: list[Reservation], new: list[Reservation], now_s: float
) -> str | None:
    """Why the sequences of a request with a deadline should not start."""
    longest, rows = max(reservation.remaining for reservation in new), sum(reservation.rows for reservation in new)
    remaining = [reservation.remaining for reservation in ahead] + [longest] * latency.foreign_sequences
    ends_s = latency.decode_s(remaining + [reservation.remaining for reservation in new])
    encode_s = latency.encode_s(rows)
    start_s = latency.prefill_s(sum(reservation.prompt_tokens for reservation in new)) + (encode_s if rows else 0)
    if (needed_s := _MARGIN * (start_s + ends_s[longest])) > (left_s := max(0, (new[0].due_s or 0) - now_s)):
        answer = f" with an answer of {longest} tokens (see max_tokens)" if longest > 1 else " or more"
        return f"it would take {needed_s:.3g} s{answer}, and its deadline leaves {left_s:.3g} s"
    undisturbed_s = latency.decode_s(remaining)
    queued_s = latency.prefill_s(0) + (latency.encode_s(0) if rows else 0)
    for reservation in ahead:
        least_s, after_s = undisturbed_s[reservation.remaining], ends_s[reservation.remaining]
        if latency.is_shared or not reservation.produced:
            least_s, after_s = least_s + queued_s, after_s + start_s
        delay_s = after_s - least_s
        if reservation.rows and not reservation.produced:
            yielded_s = latency.is_shared * ends_s[longest]
            after_s += encode_s + latency.prefill_s(reservation.prompt_tokens) + yielded_s
            delay_s += yielded_s
        if reservation.due_s and least_s / _HOPELESS < (left_s := reservation.due_s - now_s):
            margin = _MARGIN if delay_s > _SLIGHT_SHARE * left_s else _LEAST_MARGIN
            if delay_s > 0 and margin * after_s > left_s:
                return "it would make a request that has already started miss its deadline"
    return None
