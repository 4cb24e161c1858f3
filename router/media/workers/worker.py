"""A media worker. Its standard input is a socket, over which come jobs and the files that they are about."""

import logging
import os
import resource
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import av
from numpy.typing import NDArray

from router.media.workers.audio import decode_audio, windows
from router.media.workers.documents import read_image, read_page
from router.media.workers.messages import (
    Done,
    Message,
    OpenVideo,
    ReadAudio,
    ReadFrames,
    ReadImage,
    ReadPage,
    receive,
    send,
)
from router.media.workers.video import Video

# What the libraries import only when they need it. By then no file can be opened.
_LATE_IMPORTS = (
    *(f"PIL.{name}" for name in ("ImageCms", "ImageColor", "ImageFilter", "MpoImagePlugin")),
    *("av.sidedata.sidedata", "av.subtitles.stream", "copy", "mmap", "tempfile", "encodings.ascii"),
    *("encodings.latin_1", "encodings.utf_16", "encodings.utf_16_be", "encodings.utf_16_le", "numpy.ma"),
)


def serve(timeout_s: float) -> None:
    router = socket.socket(fileno=0)
    warnings.simplefilter("ignore")  # they quote the files of clients
    logging.disable()  # likewise
    _confine()
    while True:
        _, descriptors, _, _ = socket.recv_fds(router, 1, 1)
        if not descriptors:
            return
        with os.fdopen(descriptors[0], "rb") as file:
            refusal = _run_job(router, file, timeout_s)
        signal.setitimer(signal.ITIMER_REAL, 0)
        send(router, Done(refusal and refusal[:400]))


def _run_job(router: socket.socket, file: BinaryIO, timeout_s: float) -> str | None:
    """The router ends a media worker that hangs. The alarm does so when the router is gone."""
    try:
        signal.setitimer(signal.ITIMER_REAL, 2 * timeout_s)
        for result in _results(router, file):
            signal.setitimer(signal.ITIMER_REAL, 0)
            send(router, result)
            signal.setitimer(signal.ITIMER_REAL, 2 * timeout_s)
    except av.FFmpegError as error:
        return f"the file cannot be read: {error.strerror}"
    except Exception as error:  # Pillow's readers raise many types
        return str(error) if isinstance(error, ValueError) else f"the file cannot be read: {error}"
    return None


def _confine() -> None:
    """Leave one free descriptor, which the job's file takes. A media worker can then open no other file or socket."""
    for name in _LATE_IMPORTS:
        import_module(name)
    spare = os.dup(0)
    os.close(spare)
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare + 1, spare + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _results(router: socket.socket, file: BinaryIO) -> Iterator[Message | NDArray[Any]]:
    job = receive(router)
    if not os.fstat(file.fileno()).st_size:
        raise ValueError("the file is empty")
    match job:
        case ReadImage():
            yield read_image(file, job.limits.pixels, job.max_pages)
        case ReadPage():
            yield read_page(file, job.page, job.limits.pixels)
        case ReadAudio():
            yield from windows(decode_audio(file, job.limits, job.sample_rate), job.sample_rate, job.window_samples)
        case OpenVideo():
            video = Video(file, job.limits)
            yield video.info
            if isinstance(wish := receive(router), ReadFrames):
                yield from video.frames(wish.indices)


if __name__ == "__main__":
    with suppress(ConnectionError, KeyboardInterrupt):  # Ctrl-C reaches all of a router's processes
        serve(float(sys.argv[1]))
