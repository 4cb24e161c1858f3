"""Finding speech in a sound, and judging what Whisper made of it."""

from types import SimpleNamespace

import numpy as np
import pytest

from router.api.transcript_replies import srt, vtt
from router.media.voice_activity import Interval, has_pitch, voice_activity
from support.clips import RATE, speech
from support.recordings import SENTENCES, noise


@pytest.mark.parametrize("kind", ["white", "pink", "brown", "hum"])
@pytest.mark.parametrize("level", [1e-4, 0.01, 0.2])
def test_steady_sound_is_no_activity_and_speech_in_it_is_found(kind, level):
    sound, voice = level * noise(kind, 30), speech(SENTENCES[0])
    assert voice_activity(sound, RATE) == []
    sound[10 * RATE : 10 * RATE + len(voice)] += 3 * level * voice / voice.std()
    runs = voice_activity(sound, RATE)
    assert abs(runs[0].start_s - 10) < 0.3 and abs(runs[-1].end_s - 10 - len(voice) / RATE) < 0.7


def test_a_voice_has_a_pitch_and_gusts_have_none():
    gusts = noise("pink", 20) * np.sin(np.arange(20 * RATE) * 4 / RATE) ** 2
    assert voice_activity(gusts, RATE) and not has_pitch(gusts, RATE)
    assert has_pitch(speech("No"), RATE)


def test_a_segments_text_cannot_end_its_cue_or_be_markup():
    segment = SimpleNamespace(extent=Interval(3599.9996, 3601.5), text=" a\n\n<b> --> c & d")
    assert srt([segment]) == "1\n01:00:00,000 --> 01:00:01,500\na <b> -> c & d\n\n"
    assert vtt([segment]) == "WEBVTT\n\n01:00:00.000 --> 01:00:01.500\na &lt;b&gt; -&gt; c &amp; d\n\n"
