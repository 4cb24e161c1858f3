"""Finds where in a sound someone may be speaking.

Speech rises and falls several times a second, whereas noise, hum and silence are steady. So a moment is active if some
band of frequencies is well above its own floor there. Loudness plays no part, and quiet speech is found as any other.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_FRAMES_PER_S, _BIN_HZ = 50, 25
_BAND_EDGES_HZ = (100, 350, 600, 850, 1100, 1400, 1750, 2150, 2600, 3200, 4000)
_SMOOTHING_FRAMES = 5
_STEADY_FRAMES = 75  # what lasts so long is part of the floor
_ABOVE_FLOOR = 4  # 6 dB. Noise alone seldom comes to 5.
_LEAKAGE = 1e-5  # the share of a frame's power that may show in any band
_LEAST_POWER = 1e-10  # of the last bit of 16-bit sound, about
_SHORTEST_PAUSE_S = 0.3
_SHORTEST_RUN_S = 0.17  # a click is smeared to less

_LOWEST_PITCH_HZ, _HIGHEST_PITCH_HZ, _PITCH_BAND_HZ = 70, 400, 1600
_LAGS_PER_S = 4 * _PITCH_BAND_HZ
_ENVELOPE_BINS = 15
_PERIODIC_ABOVE, _VOWEL_FRAMES = 0.45, 3  # noise comes to 0.4


class Interval(NamedTuple):
    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s

    def shifted(self, by_s: float) -> "Interval":
        return Interval(self.start_s + by_s, self.end_s + by_s)

    def overlap_s(self, other: "Interval") -> float:
        return max(0, min(self.end_s, other.end_s) - max(self.start_s, other.start_s))


def voice_activity(sound: NDArray[np.float32], rate: int) -> list[Interval]:
    """In order, with a pause between any two. Music and other changing sounds count as well."""
    if len(sound) < _SHORTEST_RUN_S * rate:
        return []
    power = _around(_band_power(_spectra(sound, rate)), _SMOOTHING_FRAMES).mean(axis=-1)
    # The greatest of the nearby minima, so that the floor rises at once where a noise sets in.
    floor = _around(_around(power, _STEADY_FRAMES).min(axis=-1), _STEADY_FRAMES).max(axis=-1)
    is_active = (power > _ABOVE_FLOOR * floor).any(axis=0)
    edges_s = np.flatnonzero(np.diff(is_active, prepend=False, append=False)) / _FRAMES_PER_S
    runs: list[Interval] = []
    for start_s, end_s in edges_s.reshape(-1, 2).tolist():
        if runs and start_s - runs[-1].end_s < _SHORTEST_PAUSE_S:
            start_s = runs.pop().start_s
        runs.append(Interval(start_s, end_s))
    return [run for run in runs if run.length_s >= _SHORTEST_RUN_S]


def has_pitch(sound: NDArray[np.float32], rate: int) -> bool:
    """Whether it is periodic for a moment, as a vowel is. Gusts, knocks and whispers are not."""
    spectra = _spectra(sound, rate)[:, : _PITCH_BAND_HZ // _BIN_HZ]
    flattened = spectra / (_around(spectra, _ENVELOPE_BINS).mean(axis=-1) + _LEAST_POWER)
    correlation = np.fft.irfft(flattened, _LAGS_PER_S // _BIN_HZ)
    periods = slice(_LAGS_PER_S // _HIGHEST_PITCH_HZ, _LAGS_PER_S // _LOWEST_PITCH_HZ)
    is_periodic = correlation[:, periods].max(axis=1) > _PERIODIC_ABOVE * correlation[:, 0]
    return bool(sliding_window_view(is_periodic, _VOWEL_FRAMES).all(axis=1).any())


def _spectra(sound: NDArray[np.float32], rate: int) -> NDArray[np.float64]:
    """Power, as [frames, bins]."""
    hop, length = rate // _FRAMES_PER_S, rate // _BIN_HZ
    return np.abs(np.fft.rfft(sliding_window_view(sound, length)[::hop] * np.hanning(length) / hop)) ** 2


def _band_power(spectra: NDArray[np.float64]) -> NDArray[np.float64]:
    """[bands, frames]."""
    edges = [hz // _BIN_HZ for hz in _BAND_EDGES_HZ]
    bands = np.add.reduceat(spectra[:, : edges[-1]], edges[:-1], axis=1)
    return np.ascontiguousarray(bands.T + _LEAKAGE * spectra.sum(axis=1) + _LEAST_POWER)


def _around(values: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Adds an axis, with an odd number of values from around each one in its row."""
    padded = np.pad(values, ((0, 0), (count // 2, count // 2)), "reflect")
    return sliding_window_view(padded, count, axis=1)
