"""What a sweep sends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from common.scheduling.traffic import Targets
from triptych.bench.trace import TracedRequest


@dataclass(frozen=True)
class Sweep:
    rates: Sequence[float] = ()
    """Without any, the rate doubles until most requests miss their targets."""
    photo_share: float = 0.05
    duration_s: float = 40
    targets: Targets = field(default_factory=Targets)
    trace: Sequence[TracedRequest] = ()
    """The requests to draw from, in place of chats and photos."""

    def __str__(self) -> str:
        """All that two sweeps must share to be compared."""
        mix = f"from a file of {len(self.trace)} requests" if self.trace else f"{100 * self.photo_share:g}% photos"
        return (
            f"{self.duration_s:g} s at each rate, {mix}; first token within "
            f"{self.targets.ttft_s:g} s (photo: {self.targets.media_ttft_s:g} s), gaps within "
            f"{self.targets.gap_s:g} s"
        )


DEFAULT_SWEEP = Sweep()
