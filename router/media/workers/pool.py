"""The router's side of its media workers."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from common.config.resources import usable_cores
from common.fair_semaphore import FairExecutor
from common.scheduling.tenant import Tenant
from router.media.workers.messages import Done, Job, Message, ReadImage, ReadPage, receive, send

log = logging.getLogger(__name__)

_MAX_WORKERS = 8

T = TypeVar("T")


class MediaWorker:
    """One process. Its methods block, and raise ValueError with the cause when the file cannot be decoded."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(timeout_s)
        # The environment holds the router's keys. numpy would start a thread for each core.
        environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "router.media.workers.worker", str(timeout_s)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._is_busy = False

    @property
    def is_free(self) -> bool:
        return not self._is_busy and self._process.poll() is None

    def start(self, job: Job, file: IO[bytes]) -> None:
        self._is_busy = True
        with suppress(ConnectionError):  # `receive` tells of it
            socket.send_fds(self._socket, [b"\0"], [file.fileno()])
        self.send(job)

    def send(self, message: Message) -> None:
        with suppress(ConnectionError):
            send(self._socket, message)

    def receive(self) -> Message | NDArray[Any]:
        try:
            message = receive(self._socket)
        except TimeoutError:
            log.warning("a media worker hung")
            raise ValueError(f"its media worker made no progress for {self._timeout_s:g} s") from None
        except (EOFError, ConnectionError):
            raise ValueError(f"its media worker crashed with status {self._process.wait()}") from None
        if isinstance(message, Done):
            self._is_busy = False
            if message.refusal is not None:
                raise ValueError(message.refusal)
        return message

    def arrays(self) -> Iterator[NDArray[Any]]:
        """The rest of the job's results."""
        while isinstance(message := self.receive(), np.ndarray):
            yield message

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


class _Lease:
    """Lets the event loop end a job that a thread is running."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.worker: MediaWorker | None = None
        self.is_cancelled = False


class MediaWorkerPool:
    """Images, pages and clips each have their own places, so that a photo never waits for somebody's book or film."""

    def __init__(self, timeout_s: float) -> None:
        workers = min(_MAX_WORKERS, usable_cores())
        self._timeout_s = timeout_s
        self._lanes: dict[type[Job], FairExecutor] = {
            ReadImage: FairExecutor(workers, "image"),
            ReadPage: FairExecutor(workers, "page"),
        }
        self._clips = FairExecutor(workers, "clip")
        self._idle = [MediaWorker(timeout_s)]

    async def run(self, tenant: Tenant, job: Job, file: IO[bytes], read: Callable[[MediaWorker], T]) -> T:
        """Calls `read` in a thread, with a media worker that has begun the job. Cancelling this ends the worker."""
        lease = _Lease()
        lane = self._lanes.get(type(job), self._clips)
        try:
            return await lane.run(tenant, partial(self._work, lease, job, file, read))
        finally:
            with lease.lock:
                lease.is_cancelled = True
                if lease.worker:
                    lease.worker.kill()

    def _work(self, lease: _Lease, job: Job, file: IO[bytes], read: Callable[[MediaWorker], T]) -> T:
        worker = self._take()
        try:
            with lease.lock:  # after a cancel the file is closed, and its descriptor may be another request's
                if lease.is_cancelled:
                    raise ValueError("the request ended")
                lease.worker = worker
                worker.start(job, file)
            return read(worker)
        finally:
            with lease.lock:
                is_killed = lease.is_cancelled and lease.worker is not None
                lease.worker = None
            if worker.is_free and not is_killed:
                self._idle.append(worker)
            else:
                worker.close()
                if not self._idle:
                    self._idle.append(MediaWorker(self._timeout_s))

    def _take(self) -> MediaWorker:
        with suppress(IndexError):
            while not (worker := self._idle.pop()).is_free:
                worker.close()
            return worker
        return MediaWorker(self._timeout_s)
