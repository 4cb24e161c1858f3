"""Whether a request may start: it must meet its deadline, and leave those of admitted requests intact."""

import time
from dataclasses import dataclass, field

from common.scheduling.tenant import Claim
from router.deadlines.forecast import Situation

_MARGIN = 1.15
_LEAST_MARGIN = 1.05  # down to this, delays that are slight by themselves may add up
_SLIGHT_SHARE = 0.01
_HOPELESS = 2  # times the time that is left. Refusing others does not save such a request.


@dataclass(eq=False)
class Booking:
    """One sequence's part in the forecast."""

    claim: Claim
    due_s: float | None
    rows: int
    prompt_tokens: int
    """Like `rows`, without what the nodes have probably cached."""
    output_tokens: int
    produced: int = 0
    booked_s: float = field(default_factory=time.monotonic)

    @property
    def remaining(self) -> int:
        return max(1, self.output_tokens - self.produced)


def objection(situation: Situation, ahead: list[Booking], new: list[Booking], now_s: float) -> str | None:
    """Why the sequences of a request with a deadline should not start."""
    longest, rows = max(booking.remaining for booking in new), sum(booking.rows for booking in new)
    remaining = [booking.remaining for booking in ahead] + [longest] * situation.strangers
    ends_s = situation.decode_s(remaining + [booking.remaining for booking in new])
    encode_s = situation.encode_s(rows)
    start_s = situation.prefill_s(sum(booking.prompt_tokens for booking in new)) + (encode_s if rows else 0)
    if (needed_s := _MARGIN * (start_s + ends_s[longest])) > (left_s := max(0, (new[0].due_s or 0) - now_s)):
        return f"it would take {needed_s:.3g} s or more, and its deadline leaves {left_s:.3g} s"
    undisturbed_s = situation.decode_s(remaining)
    queued_s = situation.prefill_s(0) + (situation.encode_s(0) if rows else 0)
    for booking in ahead:
        least_s, after_s = undisturbed_s[booking.remaining], ends_s[booking.remaining]
        if situation.is_shared or not booking.produced:
            least_s, after_s = least_s + queued_s, after_s + start_s
        delay_s = after_s - least_s
        if booking.rows and not booking.produced:
            yielded_s = situation.is_shared * ends_s[longest]
            after_s += encode_s + situation.prefill_s(booking.prompt_tokens) + yielded_s
            delay_s += yielded_s
        if booking.due_s and least_s / _HOPELESS < (left_s := booking.due_s - now_s):
            margin = _MARGIN if delay_s > _SLIGHT_SHARE * left_s else _LEAST_MARGIN
            if delay_s > 0 and margin * after_s > left_s:
                return "it would make a request that has already started miss its deadline"
    return None
