"""Reads bytes with a real media worker, confined as it is in a router."""

import asyncio
import tempfile
from functools import cache

import numpy as np

from common.scheduling.tenant import DEFAULT_TENANT
from router.media.workers.messages import MediaLimits, OpenVideo, ReadAudio, ReadFrames, ReadImage, ReadPage
from router.media.workers.pool import MediaWorkerPool
from support.clips import RATE


@cache
def _pool():
    return MediaWorkerPool(timeout_s=60)


def _run(job, data, read):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        return asyncio.run(_pool().run(DEFAULT_TENANT, job, file, read))


def _limits(pixels=10**7, duration_s=1000):
    return MediaLimits(pixels, duration_s)


def read_image(data, **limits):
    (pixels,) = _run(ReadImage(_limits(**limits), 1), data, lambda worker: list(worker.arrays()))
    return pixels


def list_pages(data, max_pages=100, **limits):
    def read(worker):
        pages = worker.receive().pages
        worker.receive()
        return pages

    return _run(ReadImage(_limits(**limits), max_pages), data, read)


def read_pages(data, **limits):
    """A PDF's are at 144 dpi."""
    jobs = [ReadPage(_limits(**limits), page) for page in list_pages(data, **limits)]
    return [pixels for job in jobs for pixels in _run(job, data, lambda worker: list(worker.arrays()))]


def read_video(data, indices=None, **limits):
    def read(worker):
        info = worker.receive()
        worker.send(ReadFrames(indices or list(range(info.frame_count))))
        return info, np.stack(list(worker.arrays()))

    return _run(OpenVideo(_limits(**limits)), data, read)


def read_audio(data, **limits):
    """Windows of at most 30 s."""
    return _run(ReadAudio(_limits(**limits), RATE, 30 * RATE), data, lambda worker: list(worker.arrays()))
