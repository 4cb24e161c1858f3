"""A speech model as the router knows it, and a recording cut into that model's windows."""

import os
import tempfile
from typing import IO

from common.config.checkpoint import Checkpoint
from common.identity import piece_key
from common.models.whisper import WhisperPrompts
from common.wire import Modality, Tensor
from router.deadlines.admission import AdmissionController
from router.errors import RequestError
from router.media.files import no_room
from router.media.resources import MediaResources
from router.media.workers.messages import MediaLimits, ReadAudio
from router.media.workers.pool import MediaWorker
from router.request import Piece
from router.settings import ServingSettings

_SAMPLE_BYTES = 4


class Sound:
    """Decoded samples in a temporary file. The media worker is soon free, and a bad file is refused before any text."""

    def __init__(self, worker: MediaWorker, sample_rate: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        try:
            for window in worker.arrays():
                self._offsets.append(self._offsets[-1] + self._file.write(window.data))
            self._file.flush()
        except BaseException:
            self.close()
            raise
        self.windows = len(self._offsets) - 1
        self.duration_s = self._offsets[-1] / _SAMPLE_BYTES / sample_rate

    def window(self, index: int) -> Tensor:
        start, end = self._offsets[index : index + 2]
        return Tensor("float32", [(end - start) // _SAMPLE_BYTES], os.pread(self._file.fileno(), end - start, start))

    def close(self) -> None:
        self._file.close()


class SpeechModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings, resources: MediaResources) -> None:
        self.id = checkpoint.id
        self.admission = AdmissionController()
        self.prompts = prompts = WhisperPrompts(checkpoint)
        self._workers = resources.workers
        limits = MediaLimits(settings.max_pixels, settings.max_duration_s)
        self._job = ReadAudio(limits, prompts.sample_rate, prompts.window_samples)

    async def read(self, file: IO[bytes]) -> Sound:
        try:
            return await self._workers.run(self._job, file, lambda worker: Sound(worker, self._job.sample_rate))
        except ValueError as error:
            raise RequestError(f"file: {error}", code="invalid_audio", param="file") from error
        except OSError as error:
            raise no_room(error) from error

    def piece(self, window: Tensor) -> Piece:
        return Piece(Modality.AUDIO, piece_key(self.id, Modality.AUDIO, window), window, self.prompts.rows)
