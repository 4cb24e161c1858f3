"""A speech model as the router knows it, and a recording cut into that model's windows."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from typing import IO

from common.config.checkpoint import Checkpoint
from common.identity import piece_key
from common.models.whisper import WhisperPrompts
from common.wire import Modality, Tensor
from router.budget import Claim
from router.deadlines.admission import AdmissionController
from router.errors import RequestError, cannot_store
from router.media.files import close_later
from router.media.workers.messages import MediaLimits, ReadAudio
from router.media.workers.pool import MediaWorker
from router.request import Piece
from router.resources import SharedResources
from router.settings import ServingSettings

_SAMPLE_BYTES = 4


class Sound:
    """Decoded samples in a temporary file. The media worker is soon free, and a bad file is refused before any text."""

    def __init__(self, worker: MediaWorker, sample_rate: int, reserve: Callable[[int], None]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        try:
            for window in worker.arrays():
                reserve(self._offsets[-1] + window.nbytes)
                self._offsets.append(self._offsets[-1] + self._file.write(window.data))
            self._file.flush()
        except BaseException:
            self._file.close()
            raise
        self.windows = len(self._offsets) - 1
        self.duration_s = self._offsets[-1] / _SAMPLE_BYTES / sample_rate

    def window(self, index: int) -> Tensor:
        start, end = self._offsets[index : index + 2]
        return Tensor("float32", [(end - start) // _SAMPLE_BYTES], os.pread(self._file.fileno(), end - start, start))

    def close(self) -> None:
        close_later(self._file)


class SpeechModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings, resources: SharedResources) -> None:
        self.id = checkpoint.id
        self.admission = AdmissionController()
        self.prompts = prompts = WhisperPrompts(checkpoint)
        self._workers = resources.workers
        self._disk = resources.disk
        limits = MediaLimits(settings.max_pixels, settings.max_duration_s)
        self._job = ReadAudio(limits, prompts.sample_rate, prompts.window_samples)

    async def read(self, file: IO[bytes], claim: Claim) -> Sound:
        loop, job = asyncio.get_running_loop(), self._job

        async def hold(size_bytes: int) -> None:
            self._disk.hold(claim, (claim, "samples"), size_bytes)

        def reserve(size_bytes: int) -> None:
            asyncio.run_coroutine_threadsafe(hold(size_bytes), loop).result()

        try:
            return await self._workers.run(
                claim.tenant, job, file, lambda worker: Sound(worker, job.sample_rate, reserve)
            )
        except ValueError as error:
            raise RequestError(f"file: {error}", code="invalid_audio", param="file") from error
        except OSError as error:
            raise cannot_store(error) from error

    def piece(self, window: Tensor, salt: bytes) -> Piece:
        return Piece(Modality.AUDIO, piece_key(self.id, Modality.AUDIO, window, salt), window, self.prompts.rows)
