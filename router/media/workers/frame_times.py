"""When each packet of a video is shown, and which packets a frame needs. Built without decoding any."""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

_GRID_FPS = 30.0  # a variable frame rate is read as a player at this rate would show it

PACKET = np.dtype([("time", np.int64), ("duration", np.int64), ("is_key", bool), ("is_shown", bool)])


class FrameTimes:
    """Presents any video as one with a constant frame rate. `packets` are in decoding order, with times in ticks."""

    def __init__(self, packets: NDArray[np.void], tick_s: float, stated_rates: Iterable[Fraction | None]) -> None:
        self._times: NDArray[np.int64] = packets["time"]
        self._keys = np.flatnonzero(packets["is_key"]) if packets["is_key"].any() else np.zeros(1, np.int64)
        # A recording may begin in the middle of a group, with packets that nothing can decode.
        shown = np.flatnonzero(packets["is_shown"] & (self._times >= self._times[self._keys[0]]))
        if not len(shown):
            raise ValueError("the video has no frames")
        self._shown = shown[np.argsort(self._times[shown], kind="stable")]
        self._starts_s = (self._times[self._shown] - self._times[self._shown[0]]) * tick_s
        last_s = float(packets["duration"][self._shown[-1]]) * tick_s
        constant = next((float(rate) for rate in stated_rates if rate and self._keeps(float(rate), last_s)), None)
        self._is_constant = constant is not None
        self.fps = constant or _GRID_FPS
        duration_s = self._starts_s[-1] + max(last_s, 1 / self.fps)
        self.frame_count: int = len(shown) if constant else round(duration_s * self.fps)

    def packets(self, indices: list[int]) -> list[int]:
        """The packet that holds each of these frames."""
        ranks = np.asarray(indices)
        if not self._is_constant:
            ranks = np.searchsorted(self._starts_s, (ranks + 0.01) / self.fps, side="right") - 1
        return [int(packet) for packet in self._shown[ranks]]

    def time(self, packet: int) -> int:
        return int(self._times[packet])

    def needed(self, packets: list[int]) -> NDArray[np.bool_]:
        """A mask over all packets up to the last one needed: each of `packets`, and those since its key frame."""
        mask = np.zeros(max(packets) + 1, bool)
        for packet in set(packets):
            key = max(0, int(np.searchsorted(self._keys, packet, side="right")) - 1)
            if key and self._times[self._keys[key]] > self._times[packet]:  # an open group leans on the one before
                key -= 1
            mask[self._keys[key] : packet + 1] = True
        return mask

    def _keeps(self, fps: float, last_s: float) -> bool:
        drift = np.abs(self._starts_s * fps - np.arange(len(self._starts_s)))
        return bool(drift.max() < 0.5 and last_s * fps < 2)
