"""Test videos and sounds."""

import io
import shutil
import subprocess
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

from support.media import data_url, picture

RATE = 16_000


class Pipe(io.RawIOBase):
    """A file that cannot seek. A muxer then leaves out the duration and the index, as a browser's recorder does."""

    def __init__(self):
        self.data = bytearray()

    def write(self, chunk):
        self.data += chunk
        return len(chunk)

    def writable(self):
        return True

    def getvalue(self):
        return bytes(self.data)


def moving(count, size=(128, 96), seed=0):
    """Frames that all differ."""
    first = np.asarray(picture(seed, size))
    return [np.roll(first, (index // 16 * 7, index * 8), (0, 1)) for index in range(count)]


def video(frames, kind="mp4", codec="libx264", fps=10, *, times_ms=None, into=None, tune=None, muxer=None, **options):
    """`tune` is called with the stream before its first frame."""
    file = into or io.BytesIO()
    with av.open(file, "w", kind, container_options=muxer or {}) as container:
        stream = None
        for index, pixels in enumerate(frames):
            if stream is None:
                stream = container.add_stream(codec, rate=fps, options=options)
                stream.height, stream.width = pixels.shape[:2]
                stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "png": "rgba"}.get(codec, "yuv420p")
                if times_ms:
                    stream.codec_context.time_base = Fraction(1, 1000)
                if tune:
                    tune(stream)
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgb24" if pixels.shape[2] == 3 else "rgba"
            )
            frame.pts = times_ms[index] if times_ms else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def ruined(data, start, end):
    """With noise in place of this share of the bytes."""
    first, last = int(start * len(data)), int(end * len(data))
    return data[:first] + np.random.default_rng(0).bytes(last - first) + data[last:]


def played(data):
    """Every frame, decoded in the plainest way."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def tones(seconds, seed=0, rate=RATE):
    """The same sound at any rate."""
    generator, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    waves = [
        np.sin(hz * 6.28 * time) * np.sin(beat * time) for hz, beat in generator.uniform((150, 1), (3000, 9), (6, 2))
    ]
    return (np.sum(waves, axis=0) / 8).astype(np.float32)


def audio(channels, kind="wav", codec="pcm_s16le", rate=RATE, into=None):
    channels, file = np.atleast_2d(channels), into or io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def samples(wav):
    """Of a 16-bit mono WAV, read without FFmpeg."""
    with wave.open(io.BytesIO(wav)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32_768


def espeak(text, voice="en-us"):
    """A WAV at 22,050 Hz, with the placeholder length of one that was written to a pipe."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    return subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", "--stdin"], input=text.encode())


def speech(text, voice="en-us"):
    source = samples(espeak(text, voice))
    count = len(source) * RATE // 22_050
    return np.fft.irfft(np.fft.rfft(source)[: count // 2 + 1], count).astype(np.float32) * 0.6


def video_part(data, **fields):
    return {"type": "video_url", "video_url": {"url": data_url(data), **fields}}


def audio_part(data):
    return {"type": "audio_url", "audio_url": {"url": data_url(data)}}


def input_audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": data_url(data).partition(",")[2], "format": "wav"}}
