"""Decodes chosen frames of a video, as a player shows them, and as few others as their codec allows."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from router.media.workers.container import Damage, check_duration, open_container, stated_duration_s
from router.media.workers.frame_times import PACKET, FrameTimes
from router.media.workers.images import as_rgb
from router.media.workers.messages import MediaLimits, VideoInfo, check_pixels

_MAX_FPS = 240  # with the limit on duration, this bounds the timeline
_FALLBACK_FPS = 25
_MAX_STEP_S = 10  # a longer step in a stream's clock is a splice, as FFmpeg's command line takes it too
_UPRIGHT = np.eye(2)


class Video:
    """The file is read anew for each pass. Seeking is inexact in many formats, and recordings have no index."""

    def __init__(self, file: BinaryIO, limits: MediaLimits) -> None:
        self._file, self._limits = file, limits
        with open_container(file, limits) as container:
            stream = _video_stream(container)
            check_duration(stated_duration_s(container, file), limits)
            check_pixels(stream.codec_context.width, stream.codec_context.height, limits.pixels)
            pixel_aspect = stream.sample_aspect_ratio or 1
            self._timeline = self._scan(container, stream)
        check_duration(self._timeline.frame_count / self._timeline.fps, limits)
        first = next(self._decode([0], Damage()))  # only a frame tells its size and rotation for certain
        self._height, self._width = first.height, max(1, round(first.width * pixel_aspect))
        check_pixels(self._width, self._height, limits.pixels)
        matrix = first.side_data.get("DISPLAYMATRIX")
        self._matrix = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2] if matrix else _UPRIGHT
        self._is_turned = abs(self._matrix[0, 0]) < abs(self._matrix[0, 1])
        size = (self._width, self._height) if self._is_turned else (self._height, self._width)
        self.info = VideoInfo(self._timeline.frame_count, self._timeline.fps, *size)

    def frames(self, indices: list[int]) -> Iterator[NDArray[np.uint8]]:
        converter, damage = VideoReformatter(), Damage()
        for frame in self._decode(indices, damage):
            has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
            pixels = converter.reformat(frame, self._width, self._height, "rgba" if has_alpha else "rgb24").to_ndarray()
            yield self._upright(as_rgb(Image.fromarray(pixels)) if has_alpha else pixels.view(np.uint8))
        damage.check()

    def _upright(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        across, down = np.where(self._matrix.sum(axis=0) < 0, -1, 1)
        return (pixels.transpose(1, 0, 2) if self._is_turned else pixels)[::down, ::across]

    def _scan(self, container: InputContainer, stream: VideoStream) -> FrameTimes:
        # AVI stores no times of showing. With reordered frames, only their place in the output tells which is which.
        self._counts = container.format.name == "avi" and stream.codec_context.has_b_frames

        def rows() -> Iterator[tuple[int, int, bool, bool]]:
            for number, packet in enumerate(_packets(container, stream)):
                check_duration(number / _MAX_FPS, self._limits)
                self._counts |= packet.pts is None
                yield packet.pts or 0, packet.duration or 0, packet.is_keyframe, not packet.is_discard

        packets = np.fromiter(rows(), PACKET)
        if not len(packets):
            raise ValueError("the video has no frames")
        if not self._counts:
            return FrameTimes(packets, float(stream.time_base or 1), [stream.average_rate, stream.guessed_rate])
        rate = stream.guessed_rate or stream.average_rate
        packets["time"], packets["duration"], packets["is_key"] = np.arange(len(packets)), 1, False
        return FrameTimes(packets, 1 / float(rate or _FALLBACK_FPS), [rate])

    def _decode(self, indices: list[int], damage: Damage) -> Iterator[av.VideoFrame]:
        """A frame that is damaged gives way to the one before it, as in a player."""
        packets = self._timeline.packets(indices)
        due = deque(self._timeline.time(packet) for packet in packets)
        last = None
        for number, frame in enumerate(self._run_codec(packets, damage)):
            time = number if self._counts or frame.pts is None else frame.pts
            while due and due[0] <= time:
                yield frame if due.popleft() == time else last or frame
            if not due:
                return
            last = frame
        if last is None:
            raise ValueError("none of its frames can be decoded")
        yield from [last] * len(due)

    def _run_codec(self, packets: list[int], damage: Damage) -> Iterator[av.VideoFrame]:
        needed, wanted = self._timeline.needed(packets), set(packets)
        with open_container(self._file, self._limits) as container:
            stream = _video_stream(container)
            codec = stream.codec_context
            codec.options = {"max_pixels": str(min(self._limits.pixels, 2**31 - 1))}
            codec.thread_type = "AUTO"
            can_skip = codec.name == "h264" and not self._counts  # in HEVC, higher layers may use "unused" frames
            for number, packet in enumerate(_packets(container, stream)):
                if not self._counts and not needed[number]:
                    continue
                if can_skip:
                    codec.skip_frame = "DEFAULT" if number in wanted else "NONREF"
                with damage.packet():
                    yield from codec.decode(packet)
                if not self._counts and not needed[number + 1 : number + 2].any():
                    with suppress(av.InvalidDataError):
                        yield from codec.decode(None)
                    codec.flush_buffers()
                    if number + 1 == len(needed):
                        return
            yield from codec.decode(None)


def _video_stream(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:  # a song's cover
            if stream.codec_context is None:
                raise ValueError("its video codec is not supported")
            return stream
    raise ValueError("the file has no video")


def _packets(container: InputContainer, stream: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    packets = (packet for packet in container.demux(stream) if packet.size)
    is_spliceable = container.format.name in ("mpegts", "mpeg")
    return _on_one_clock(packets, _MAX_STEP_S / float(stream.time_base or 1)) if is_spliceable else packets


def _on_one_clock(packets: Iterator["av.Packet[VideoStream]"], max_step: float) -> Iterator["av.Packet[VideoStream]"]:
    """These streams may be joined with `cat`, and each part then brings its own clock."""
    shift, end, last = 0, 0, None
    for packet in packets:
        if packet.pts is not None and packet.dts is not None:
            if last is not None and not 0 <= packet.dts - last <= max_step:
                shift = end - packet.pts
            last = packet.dts
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
            end = max(end, packet.pts + (packet.duration or 1))
        yield packet
