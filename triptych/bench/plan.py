"""What a sweep sends, and the latency targets that requests are held to."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Targets:
    chat_ttft_s: float = 1.0
    photo_ttft_s: float = 20.0
    gap_s: float = 0.25

    def are_met(self, ttft_s: float, worst_gap_s: float, is_photo: bool) -> bool:
        return ttft_s <= (self.photo_ttft_s if is_photo else self.chat_ttft_s) and worst_gap_s <= self.gap_s


@dataclass(frozen=True)
class Sweep:
    rates: Sequence[float] = ()
    """Without any, the rate doubles until most requests miss their targets."""
    photo_share: float = 0.05
    duration_s: float = 40
    targets: Targets = Targets()

    def __str__(self) -> str:
        """All that two sweeps must share to be compared."""
        return (
            f"{self.duration_s:g} s at each rate, {100 * self.photo_share:g}% photos; first token within "
            f"{self.targets.chat_ttft_s:g} s (photo: {self.targets.photo_ttft_s:g} s), gaps within "
            f"{self.targets.gap_s:g} s"
        )


DEFAULT_SWEEP = Sweep()
