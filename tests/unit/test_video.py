"""Videos as people have them give the frames that a player shows."""

import io
import socket
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from router.media.workers.frame_times import PACKET, FrameTimes
from support.clips import Pipe, audio, moving, played, ruined, tones, video
from support.decoding import read_audio, read_video

FRAMES = moving(60)
GROUPS = {"g": "12", "bf": "3"}
FILES = {
    "h264": ("mp4", "libx264", {**GROUPS, "x264-params": "b-adapt=0:scenecut=0"}),
    "h264-open-groups": ("mp4", "libx264", {**GROUPS, "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc": ("mov", "libx265", {"x265-params": "keyint=12:b-adapt=0:log-level=none"}),
    "vp8": ("webm", "libvpx", {"g": "12"}),
    "vp9": ("webm", "libvpx-vp9", {"g": "12"}),
    "av1": ("matroska", "libsvtav1", {"g": "12"}),
    "h264-ts": ("mpegts", "libx264", GROUPS),
    "h264-flv": ("flv", "libx264", GROUPS),
    "h264-avi": ("avi", "libx264", {**GROUPS, "x264-params": "b-adapt=0:scenecut=0"}),
    "mpeg4-avi": ("avi", "mpeg4", GROUPS),
    "mjpeg": ("avi", "mjpeg", {}),
    "mpeg2": ("vob", "mpeg2video", GROUPS),
    "wmv": ("asf", "wmv2", {"g": "12"}),
    "gif": ("gif", "gif", {}),
}


def nearest(frames, originals=FRAMES):
    return [int(np.argmin([np.abs(frame.astype(int) - other).mean() for other in originals])) for frame in frames]


@pytest.mark.parametrize("name", FILES)
def test_chosen_frames_equal_those_of_a_full_decode(name):
    kind, codec, options = FILES[name]
    data = video(FRAMES, kind, codec, fps=25, **options)
    for indices in ([0, 1, 1, 10, 11, 12, 13, 35, 47, 59], [23], [22, 58]):
        info, frames = read_video(data, indices)
        assert (info.frame_count, info.fps, info.height, info.width) == (60, 25, 96, 128)
        assert (frames == played(data)[indices]).all()


def test_only_the_groups_of_the_chosen_frames_are_needed():
    packets = np.array([(time, 1, time % 10 == 0, True) for time in range(1000)], PACKET)
    timeline = FrameTimes(packets, 0.04, [Fraction(25)])
    assert list(np.flatnonzero(timeline.needed(timeline.packets([2, 500, 991])))) == [0, 1, 2, 500, 990, 991]


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rotated_phone_video_is_upright(degrees, mirrored):
    stored = [np.rot90(frame[:, ::-1] if mirrored else frame, -degrees // 90) for frame in FRAMES[:4]]
    info, frames = read_video(video(stored, tune=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)))
    assert (info.height, info.width) == (96, 128)
    assert np.abs(frames.astype(int) - FRAMES[:4]).mean() < 10


def test_pixels_that_are_not_square_are_stretched():
    def tune(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    _, frames = read_video(video([frame[:, ::2] for frame in FRAMES[:3]], tune=tune))
    assert np.abs(frames.astype(int) - FRAMES[:3]).mean() < 12


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_a_variable_frame_rate_is_read_by_time(kind, codec):
    data = video(FRAMES[:6], kind, codec, times_ms=[0, 100, 200, 5000, 5100, 8000], bf="0")
    info, _ = read_video(data, [0])
    assert 8 <= info.frame_count / info.fps < 11
    indices = [round(time_s * info.fps) for time_s in (0, 0.1, 1, 4.9, 5, 7, 8)]
    assert nearest(read_video(data, indices)[1]) == [0, 1, 2, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("kind", "codec", "muxer"), [("webm", "libvpx", None), ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"})]
)
def test_a_recording_without_a_duration(kind, codec, muxer):
    data = video(FRAMES, kind, codec, into=Pipe(), muxer=muxer, g="12")
    info, frames = read_video(data)
    assert (info.frame_count, info.fps) == (60, 10) and (frames == played(data)).all()
    with pytest.raises(ValueError, match="--max-duration-s"):
        read_video(data, duration_s=5)


def test_a_clip_trimmed_without_encoding_starts_where_it_was_cut():
    out = io.BytesIO()
    with av.open(io.BytesIO(video(FRAMES, g="30"))) as source, av.open(out, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(Fraction(7, 10) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                target.mux(packet)
    info, frames = read_video(out.getvalue(), [0, 52])
    assert (info.frame_count, nearest(frames)) == (53, [7, 59])


def test_one_frame():
    info, frames = read_video(video(FRAMES[:1]))
    assert (info.frame_count, nearest(frames)) == (1, [0])


def test_transparent_frames_are_white():
    clear = [np.dstack([frame, np.zeros((96, 128), np.uint8)]) for frame in FRAMES[:2]]
    assert (read_video(video(clear, "mov", "png"))[1] == 255).all()


@pytest.mark.parametrize(
    ("kind", "muxer"), [("mp4", None), ("mp4", {"movflags": "frag_keyframe"}), ("matroska", None), ("avi", None)]
)
def test_a_truncated_video_is_refused(kind, muxer):
    data = video(FRAMES, kind, muxer=muxer)
    with pytest.raises(ValueError, match="truncated"):
        read_video(data[: len(data) * 3 // 4])


def test_a_ruined_video_is_refused():
    with pytest.raises(ValueError, match="damaged"):
        read_video(ruined(video(FRAMES, g="12"), 0.3, 0.8))


@pytest.mark.parametrize(("kind", "codec"), [("mpegts", "libx264"), ("vob", "mpeg2video")])
def test_joined_streams_play_through(kind, codec):
    data = b"".join(video(part, kind, codec, fps=25, **GROUPS) for part in (FRAMES[:30], FRAMES[30:]))
    info, frames = read_video(data, [0, 20, 35, 55])
    assert (info.frame_count, nearest(frames)) == (60, [0, 20, 35, 55])


def test_a_late_start_does_not_count_as_length():
    data = video(FRAMES[:3], "matroska", times_ms=[90_000, 90_100, 90_200], bf="0")
    assert nearest(read_video(data, [0], duration_s=5)[1]) == [0]


def test_other_bad_files_and_limits_name_their_cause():
    for data, limits, cause in (
        (b"", {}, "empty"),
        (b"<html></html>" * 100, {}, "not video or audio"),
        (audio(tones(1)), {}, "has no video"),
        (video(FRAMES), {"pixels": 10_000}, "--max-pixels"),
        (video(FRAMES), {"duration_s": 5}, "--max-duration-s"),
    ):
        with pytest.raises(ValueError, match=cause):
            read_video(data, **limits)


def test_a_playlist_opens_no_file_and_no_url(tmp_path):
    (tmp_path / "part.ts").write_bytes(video(FRAMES, "mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in (tmp_path / "part.ts", f"http://127.0.0.1:{server.getsockname()[1]}/part.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:6,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                for read in (read_video, read_audio):
                    with pytest.raises(ValueError, match="supported format"):
                        read(playlist.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_decoder_that_holds_its_file_can_open_no_other():
    script = "import os, router.media.workers.worker as w; w._confine(); os.dup(0); print('one'); open(w.__file__)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.stdout == "one\n" and "Too many open files" in result.stderr
