"""Where the time went between the start of a process and its being ready."""

import sys
import time

import psutil


class StartupTimer:
    """Its first phase, the imports, runs from the start of the process until this is made."""

    def __init__(self) -> None:
        self._phases_s = {"imports": _process_age_s()}
        self._last_s = time.monotonic()

    def end_phase(self, name: str) -> None:
        now_s = time.monotonic()
        self._phases_s[name], self._last_s = now_s - self._last_s, now_s

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self._phases_s.items())
        return f"{sum(self._phases_s.values()):.1f} s ({phases})"


def _process_age_s() -> float:
    created_s = psutil.Process().create_time()
    if sys.platform == "linux":  # which gives the time of its boot only in whole seconds
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (created_s - psutil.boot_time())
    return time.time() - created_s
