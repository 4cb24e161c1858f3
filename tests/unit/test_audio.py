"""Sound as people have it gives the samples of the clean clip."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.media.workers.audio import windows
from support.clips import RATE, Pipe, audio, espeak, moving, ruined, samples, tones, video
from support.decoding import read_audio

CLEAN = tones(3)


def error(sound):
    """Relative to the clean clip, at the best shift: some containers do not record an encoder's delay."""
    middle = CLEAN[RATE : 2 * RATE]
    shift = np.correlate(sound[RATE - 100 : 2 * RATE + 3000], middle).argmax() - 100
    return np.linalg.norm(sound[RATE + shift : 2 * RATE + shift] - middle) / np.linalg.norm(middle)


def test_a_clean_clip_is_read_exactly():
    (sound,) = read_audio(audio(CLEAN))
    assert (sound == samples(audio(CLEAN))).all()


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "channels", "tolerance"),
    [
        ("wav", "pcm_s16le", 44_100, 2, 0.01),
        ("wav", "pcm_s24le", 96_000, 6, 0.01),
        ("wav", "pcm_f32le", 48_000, 1, 0.01),
        ("wav", "pcm_u8", 22_050, 1, 0.05),
        ("wav", "pcm_mulaw", 8000, 1, 0.05),
        ("aiff", "pcm_s16be", 44_100, 2, 0.01),
        ("flac", "flac", 44_100, 2, 0.01),
        ("ipod", "alac", 44_100, 2, 0.01),
        ("mp3", "libmp3lame", 44_100, 2, 0.15),
        ("ipod", "aac", 44_100, 2, 0.15),
        ("adts", "aac", 48_000, 1, 0.3),
        ("ogg", "libopus", 48_000, 2, 0.15),
        ("webm", "libopus", 48_000, 1, 0.15),
    ],
)
def test_formats_rates_and_channels(kind, codec, rate, channels, tolerance):
    (sound,) = read_audio(audio([tones(3, rate=rate)] * channels, kind, codec, rate))
    assert abs(len(sound) - len(CLEAN)) < RATE / 10 and error(sound) < tolerance


def test_a_speaker_on_one_channel_is_heard():
    (sound,) = read_audio(audio([0 * CLEAN, CLEAN]))
    assert error(2 * sound) < 0.01


@pytest.mark.parametrize(("kind", "codec"), [("wav", "pcm_s16le"), ("webm", "libopus"), ("flac", "flac")])
def test_a_recording_without_a_duration(kind, codec):
    data = audio(CLEAN, kind, codec, into=Pipe())
    assert error(read_audio(data)[0]) < 0.15
    with pytest.raises(ValueError, match="--max-duration-s"):
        read_audio(data, duration_s=2)


def test_a_wav_with_a_placeholder_length():
    data = espeak("Hello")
    assert abs(len(read_audio(data, duration_s=5)[0]) / RATE - (len(data) - 44) / 2 / 22_050) < 0.01


def test_joined_mp3s_of_two_rates_play_through():
    data = b"".join(audio(tones(3, rate=rate), "mp3", "libmp3lame", rate) for rate in (44_100, 48_000))
    assert abs(len(read_audio(data)[0]) / RATE - 6) < 0.4


def test_samples_that_are_not_numbers_are_silence():
    sound = CLEAN.copy()
    sound[5] = np.nan
    assert read_audio(audio(sound, codec="pcm_f32le"))[0][5] == 0


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ipod", "aac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
    ],
)
def test_a_truncated_sound_is_refused(kind, codec):
    data = audio(CLEAN, kind, codec)
    with pytest.raises(ValueError, match="truncated"):
        read_audio(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(("kind", "codec"), [("mp3", "libmp3lame"), ("ipod", "aac"), ("flac", "flac")])
def test_a_ruined_sound_is_refused(kind, codec):
    with pytest.raises(ValueError, match=r"damaged|truncated"):
        read_audio(ruined(audio(tones(10), kind, codec), 0.3, 0.8))


def test_a_click_is_no_reason_to_refuse():
    assert len(read_audio(ruined(audio(tones(10), "ipod", "aac"), 0.5, 0.503))[0]) > 9.5 * RATE


def test_a_guessed_duration_is_not_held_against_the_limit():
    low, high = (audio(tones(s, rate=r), "mp3", "libmp3lame", r, into=Pipe()) for s, r in ((3, 8000), (20, 44_100)))
    assert abs(sum(map(len, read_audio(low + high, duration_s=25))) / RATE - 23) < 0.5


def test_a_file_without_sound_is_named():
    for data in (video(moving(2)), audio(CLEAN, into=Pipe())[:78]):
        with pytest.raises(ValueError, match="no sound"):
            read_audio(data)


def test_long_sound_is_cut_in_its_pauses():
    sound = tones(70)
    for start_s in (10, 22, 47):
        sound[start_s * RATE : start_s * RATE + RATE // 2] *= 0.001
    ends_s = np.cumsum([len(window) for window in read_audio(audio(sound))]) / RATE
    assert len(ends_s) == 3 and 22.1 < ends_s[0] < 22.4 and 47.1 < ends_s[1] < 47.4 and ends_s[2] == 70


@given(count=st.integers(1, 20_000), chunks=st.integers(1, 40), seed=st.integers(0, 9))
def test_windows_lose_nothing_and_do_not_depend_on_the_packets(count, chunks, seed):
    sound = np.random.default_rng(seed).normal(size=count).astype(np.float32)
    cut = list(windows(np.array_split(sound, chunks), 100, 3000))
    assert (np.concatenate(cut) == sound).all()
    assert list(map(len, cut)) == [len(window) for window in windows([sound], 100, 3000)]
    assert all(min(count, 300) <= len(window) <= 3000 for window in cut) and (len(cut) == 1) == (count <= 3000)
