"""A speech model as the router knows it, and a recording cut into that model's windows."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.identity import Features, piece_key
from common.models.whisper import WhisperPrompts
from common.wire import Modality, Tensor
from router.budget import Claim
from router.deadlines.admission import AdmissionController
from router.errors import RequestError, cannot_store
from router.media.files import close_later
from router.media.voice_activity import Interval, has_pitch, voice_activity
from router.media.workers.messages import MediaLimits, ReadAudio
from router.media.workers.pool import MediaWorker
from router.request import Piece
from router.resources import SharedResources
from router.settings import ServingSettings

_SAMPLE_BYTES = 4
_FEW_WORDS_S = 3
_FAINT_PEAK, _USUAL_PEAK = 0.01, 0.3


@dataclass(frozen=True)
class Window:
    """Its times count from the recording's start."""

    extent: Interval
    activity: list[Interval]
    lacks_vowels: bool
    """Whether its activity has no pitch, though it lasts too long to be a word or two, such as "six"."""
    gain: float


class Sound:
    """Decoded samples in a temporary file. The media worker is soon free, and a bad file is refused before any text."""

    def __init__(self, worker: MediaWorker, sample_rate: int, reserve: Callable[[int], None]) -> None:
        self.windows: list[Window] = []
        """Only those in which someone may be speaking. Whisper makes words up for the others."""
        self.duration_s = 0.0
        self._rate = sample_rate
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for samples in worker.arrays():
                reserve(self._file.tell() + samples.nbytes)
                self._file.write(samples.data)
                extent = Interval(self.duration_s, self._file.tell() / _SAMPLE_BYTES / sample_rate)
                if activity := voice_activity(samples, sample_rate):
                    activity = [run.shifted(extent.start_s) for run in activity]
                    is_long = sum(run.length_s for run in activity) > _FEW_WORDS_S
                    lacks_vowels = is_long and not has_pitch(samples, sample_rate)
                    self.windows.append(Window(extent, activity, lacks_vowels, _gain(samples)))
                self.duration_s = extent.end_s
            self._file.flush()
        except BaseException:
            self._file.close()
            raise

    def samples(self, extent: Interval, gain: float) -> Tensor:
        start, end = (round(time_s * self._rate) for time_s in extent)
        data = os.pread(self._file.fileno(), (end - start) * _SAMPLE_BYTES, start * _SAMPLE_BYTES)
        return Tensor("float32", [end - start], (np.frombuffer(data, np.float32) * np.float32(gain)).data)

    def close(self) -> None:
        close_later(self._file)


def _gain(samples: NDArray[np.float32]) -> float:
    """Whisper mishears faint speech, or takes it for none."""
    peak = float(np.abs(samples).max())
    return _USUAL_PEAK / peak if peak < _FAINT_PEAK else 1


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
        features = Features(window)
        key = piece_key(self.id, Modality.AUDIO, features, salt)
        return Piece(features, self.prompts.rows, modality=Modality.AUDIO, key=key)
