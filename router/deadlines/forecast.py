"""When work will finish, given the nodes' measured step times and what is ahead of it."""

import math
from collections import Counter
from dataclasses import dataclass

from common.scheduling.step_profile import StepProfile, seconds


@dataclass(frozen=True)
class StageLoad:
    """The nodes of one stage."""

    profiles: list[StepProfile]
    backlog: int
    """Rows or tokens that go first. On decode: sequences that only share the steps."""

    def step_s(self, size: float) -> float:
        times = [time_s for profile in self.profiles if (time_s := seconds(profile, size))]
        return len(times) / sum(1 / time_s for time_s in times) if times else 0.0

    def share(self, amount: float) -> float:
        return amount / max(1, len(self.profiles))


@dataclass(frozen=True)
class LatencyModel:
    encode: StageLoad
    prefill: StageLoad
    decode: StageLoad
    decode_capacity: int
    """How many sequences a decode node runs at once."""
    foreign_sequences: int = 0
    """Sequences of other routers that go first."""
    is_shared: bool = False
    """Whether decode shares a device: then a prompt delays those who are streaming, and their tokens an encoder."""

    def encode_s(self, rows: int) -> float:
        """Pieces spread over all encoders."""
        return self.encode.step_s(self.encode.share(self.encode.backlog + rows))

    def prefill_s(self, tokens: int) -> float:
        """A prompt runs on one node."""
        return self.prefill.step_s(self.prefill.share(self.prefill.backlog) + tokens)

    def decode_s(self, remaining: list[int]) -> dict[int, float]:
        """For each number of tokens to go, when a sequence ends if all of these run from now on."""
        decode, capacity = self.decode, self.decode_capacity
        ends, elapsed_s, done, alive = {}, 0.0, 0, len(remaining)
        for tokens, count in sorted(Counter(remaining).items()):
            batch = min(capacity, math.ceil(decode.share(alive + decode.backlog)))
            elapsed_s += (tokens - done) * decode.step_s(batch) * max(1, decode.share(alive) / capacity)
            ends[tokens], done, alive = elapsed_s, tokens, alive - count
        return ends
