"""The chats that a check asks. Their media are made here, in formats that lose nothing."""

import base64
import io
import wave
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import av
import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from common.wire import Modality

_FRAMES, _FPS = 4, 2
_SOUND_S = 2


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    kind: str = ""
    urls: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    """The same media, for the model's processor."""
    is_chat: bool = True

    @property
    def request(self) -> dict[str, Any]:
        if not self.is_chat:
            return {"prompt": self.text}
        parts: list[Any] = [{"type": f"{self.kind}_url", f"{self.kind}_url": {"url": url}} for url in self.urls]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]
        return {"messages": messages, **({"mm_processor_kwargs": {"fps": _FPS}} if self.kind == "video" else {})}


COMPLETION = Case("text", "The three longest rivers of the world are", is_chat=False)
"""For a model with no chat template."""


def cases_for(modalities: Container[Modality], sample_rate: int) -> list[Case]:
    cases = [Case("text", "Name three rivers, and say where each of them flows.")]
    if Modality.IMAGE in modalities:
        pictures = [_picture(seed, size) for seed, size in enumerate([(330, 170), (120, 260), (200, 200)])]
        for name, images in (("one image", pictures[:1]), ("two images", pictures[1:])):
            cases.append(Case(name, "Describe the colours.", "image", list(map(_png, images)), {"images": [images]}))
    if Modality.VIDEO in modalities:
        frames = np.array([_picture(10 + index, (128, 96)) for index in range(_FRAMES)])
        metadata = VideoMetadata(_FRAMES, _FPS, duration=_FRAMES / _FPS, frames_indices=list(range(_FRAMES)))
        arguments = {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False, "fps": _FPS}
        cases.append(Case("video", "What changes?", "video", [_movie(frames)], arguments))
    if Modality.AUDIO in modalities:
        time_s = np.arange(_SOUND_S * sample_rate) / sample_rate
        samples = (12_000 * np.sin(2_000 * time_s * (1 + time_s)) * np.sin(7 * time_s)).astype(np.int16)
        arguments = {"audio": [samples.astype(np.float32) / 32_768], "sampling_rate": sample_rate}
        cases.append(Case("sound", "What do you hear?", "audio", [_wav(samples, sample_rate)], arguments))
    return cases


def _picture(seed: int, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)).resize(size)


def _png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return _data_url(file)


def _movie(frames: Any) -> str:
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream: Any = container.add_stream("png", rate=_FPS)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    return _data_url(file)


def _wav(samples: Any, sample_rate: int) -> str:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    return _data_url(file)


def _data_url(file: io.BytesIO) -> str:
    return f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
