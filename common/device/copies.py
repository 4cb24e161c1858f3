"""Copies to and from an accelerator that do not wait for the step that it is running. On a CPU they are plain."""

import logging
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import numpy as np
import torch

log = logging.getLogger(__name__)


class Copy(Protocol):
    """A copy that may still be running."""

    def is_done(self) -> bool:
        """Raises OSError if it failed. After that or True, it writes no more."""


class SideCopy:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: torch.cuda.Event | None = None

    @contextmanager
    def issuing(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        with self._as_os_error(), torch.cuda.stream(stream := _side_stream(self._device)):
            yield
            self._event = stream.record_event()

    def is_done(self) -> bool:
        if self._event is None:
            return True
        with self._as_os_error():
            return bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            with self._as_os_error():
                self._event.synchronize()

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            exit_if_faulted(self._device)  # which also waits for what was issued
            raise OSError(f"a copy on {self._device} failed: {error}") from error


def host_buffer(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Bytes that `device` can copy without the host. torch reuses them only after such a copy has ended."""
    return torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def upload_integers(values: list[int], device: torch.device) -> torch.Tensor:
    """Several times quicker than `torch.tensor`."""
    return upload(torch.from_numpy(np.frombuffer(array("q", values), np.int64)), device)


def finish_work(device: torch.device) -> None:
    """Wait for what this thread has issued. Peers and the side stream cannot see that it is still running."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def exit_if_faulted(device: torch.device) -> None:
    """Call this after an error. A CUDA context that has faulted fails all later work, so the process must go."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            log.exception("%s has faulted", device)
            os._exit(1)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
