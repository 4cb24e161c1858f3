"""Whisper's published weights, through the three roles and the `openai` client."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import astuple

import httpx
import numpy as np
import openai
import pytest
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

from router.media.voice_activity import has_pitch
from support import recordings, tiny
from support.browser import ask, expect, opened
from support.clips import RATE, audio, espeak, samples, speech
from support.cluster import Cluster, eventually, frozen, triptych
from support.decoding import read_audio
from support.media import user
from support.terminal import run

SENTENCES = [
    "The weather is very nice today, and we are going to the park.",
    "Please call me back in the morning, because I have a question.",
    "My brother works in a small office near the train station.",
    "We would like to order two cups of coffee and some water.",
]
GERMAN = "Guten Morgen, ich habe heute leider keine Zeit, weil ich arbeiten muss."


@pytest.fixture(scope="module")
def whisper():
    with Cluster(tiny.by_file(tiny.WHISPER)) as cluster:
        cluster.start_exact()
        yield cluster


@pytest.fixture
def cluster(whisper):
    yield whisper
    whisper.settle()


@pytest.fixture(scope="module")
def expected():
    processor = AutoProcessor.from_pretrained(tiny.WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(tiny.WHISPER, dtype=torch.float32)

    encode, heard = model.model.encoder.forward, {}

    def encode_once(input_features, **options):
        if (key := input_features.numpy().tobytes()) not in heard:
            heard[key] = encode(input_features, **options)
        return copy(heard[key])

    model.model.encoder.forward = encode_once

    def text(sound, hint=None, task="transcribe", **options):
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        if hint:
            options["prompt_ids"] = processor.get_prompt_ids(hint, return_tensors="pt")
        (tokens,) = model.generate(features, task=task, do_sample=False, **options)
        return processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    return text


@pytest.fixture(scope="module")
def long_wav():
    return audio(np.concatenate([np.pad(speech(text), (0, RATE // 2)) for text in SENTENCES * 3]))


@pytest.fixture(scope="module")
def long_text(expected, long_wav):
    return "".join(map(expected, read_audio(long_wav))).lstrip()


def transcribe(cluster, data, **fields):
    return cluster.openai.audio.transcriptions.create(model=cluster.model, file=("clip", data), **fields)


def test_speech_is_transcribed_as_json_and_text(cluster):
    result = transcribe(cluster, espeak(SENTENCES[0]))
    assert "we are going to the park" in result.text.lower() and 3 <= result.usage.seconds <= 7
    assert transcribe(cluster, espeak(SENTENCES[0]), response_format="text") == result.text


def test_clips_equal_the_reference_alone_and_at_once(cluster, expected):
    wavs = [audio(speech(text)) for text in SENTENCES[1:]]
    texts = [expected(samples(wav), language="en").lstrip() for wav in wavs]
    assert [transcribe(cluster, wav, language="en").text for wav in wavs] == texts
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda wav: transcribe(cluster, wav, language="en-US").text, wavs * 2)) == texts * 2


def test_clips_equal_the_reference_on_a_worker(cluster, expected, long_wav, long_text):
    wavs = [audio(speech(text)) for text in SENTENCES[1:]]
    texts = [expected(samples(wav)).lstrip() for wav in wavs] + [long_text]
    with cluster.with_worker() as worker, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda wav: transcribe(worker, wav).text, [*wavs, long_wav])) == texts


def test_language_detection_translation_and_hint_equal_the_reference(cluster, expected):
    wav = audio(speech(GERMAN, "de"))
    sound = samples(wav)
    detected = transcribe(cluster, wav).text
    assert detected == expected(sound).lstrip() == transcribe(cluster, wav, language="german").text
    assert detected != transcribe(cluster, wav, language="en").text
    translated = cluster.openai.audio.translations.create(model=cluster.model, file=("clip", wav)).text
    assert translated == expected(sound, task="translate").lstrip() != detected
    hint = "guten morgen alles klein und ohne komma"
    assert transcribe(cluster, wav, prompt=hint).text == expected(sound, hint).lstrip() != detected


def test_a_long_recording_equals_the_reference_window_by_window_and_streams(cluster, long_wav, long_text):
    windows = read_audio(long_wav)
    assert len(windows) > 1 and all(np.abs(window[-RATE // 10 :]).max() < 0.01 for window in windows)
    *deltas, done = transcribe(cluster, long_wav, stream=True)
    assert len(deltas) > 50 and "".join(event.delta for event in deltas) == done.text
    assert done.text == long_text == transcribe(cluster, long_wav).text


def test_silence_has_no_words(cluster):
    silence = np.zeros(65 * RATE, np.float32)
    assert transcribe(cluster, audio(silence)).text == ""
    assert [event.text for event in transcribe(cluster, audio(silence), stream=True)] == [""]
    verbose = transcribe(cluster, audio(silence), response_format="verbose_json")
    assert (verbose.duration, verbose.segments) == (65, [])
    assert transcribe(cluster, audio(silence), response_format="vtt").strip() == "WEBVTT"


def test_noise_has_no_words_alone_in_gusts_or_after_speech(cluster):
    noise = np.random.default_rng(0).normal(0, 0.01, 60 * RATE).astype(np.float32)
    gusts = noise[: 20 * RATE] * 5 * np.sin(np.arange(20 * RATE) * 4 / RATE) ** 2
    assert [transcribe(cluster, audio(each)).text for each in (noise[: 20 * RATE], gusts)] == ["", ""]
    sentence = speech(SENTENCES[1])
    heard = [transcribe(cluster, audio(each)).text for each in (sentence, np.concatenate([sentence, noise]))]
    assert recordings.words(heard[0]) == recordings.words(heard[1]) and "in the morning" in heard[0]


def test_a_word_whose_vowel_is_too_short_for_a_pitch_is_kept(cluster):
    word = speech("Fifty")
    assert not has_pitch(word, RATE) and transcribe(cluster, audio(word), language="en").text


def test_quiet_speech_is_kept(cluster):
    assert "in the morning" in transcribe(cluster, audio(speech(SENTENCES[1]) / 300)).text


def test_segments_and_subtitles_are_timed_from_the_recordings_start(cluster):
    sound, truth = recordings.recording(speech, 70, seed=1)
    wav = audio(sound)
    verbose = transcribe(cluster, wav, language="en", response_format="verbose_json")
    assert (verbose.duration, verbose.language) == (70, "english")
    assert verbose.text == "".join(each.text for each in verbose.segments).lstrip()
    cues = [recordings.Cue(each.start, each.end, each.text.strip()) for each in verbose.segments]
    assert cues[-1].end_s > 45 and max(recordings.time_errors_s(cues, truth)) < 1
    srt, vtt = (transcribe(cluster, wav, language="en", response_format=name) for name in ("srt", "vtt"))
    assert [(round(cue.start_s, 3), round(cue.end_s, 3), cue.text) for cue in recordings.read_srt(srt)] == [
        *map(astuple, cues)
    ]
    assert vtt.startswith("WEBVTT\n\n00:00:0") and vtt.count(" --> ") == len(cues)


def test_timed_text_equals_the_reference(cluster, expected):
    wav = audio(np.concatenate([np.pad(speech(text), (0, RATE // 2)) for text in SENTENCES[:3]]))
    verbose = transcribe(cluster, wav, language="en", response_format="verbose_json")
    assert len(verbose.segments) > 1
    assert verbose.text == expected(samples(wav), language="en", return_timestamps=True).lstrip()


def test_a_window_that_loops_is_tried_again_and_gives_the_same_text_each_time(cluster):
    wav = audio(speech("no " * 30))
    first, again = (transcribe(cluster, wav, language="en", response_format="verbose_json") for _ in range(2))
    assert first.segments[0].temperature > 0 and len(first.segments[0].tokens) < 100 and first.text == again.text


def test_a_disconnect_cancels_every_window(cluster, long_wav):
    upload = httpx.Request("POST", "http://test", data={"model": cluster.model}, files={"file": long_wav[:-2] + b"ab"})
    head = "".join(f"{name}: {value}\r\n" for name, value in upload.headers.items())
    with frozen(*cluster.nodes("encode")):
        with socket.create_connection(("127.0.0.1", cluster.port)) as client:
            client.sendall(f"POST /v1/audio/transcriptions HTTP/1.1\r\n{head}\r\n".encode() + upload.read())
            eventually(lambda: any(node["running"] for node in cluster.nodes("prefill")))
        eventually(lambda: not any(node["running"] for node in cluster.nodes("prefill")))


@pytest.mark.parametrize(
    ("data", "fields", "cause"),
    [
        (b"", {}, "file: the file is empty"),
        (b"<html></html>", {}, "not video or audio"),
        (b"x", {"language": "klingon"}, "language: the model does not know"),
        (b"x", {"response_format": "diarized_json"}, "response_format"),
        (b"x", {"response_format": "srt", "stream": True}, "a stream has no times"),
        (b"x", {"extra_body": {"use_beam_search": True}}, "use_beam_search"),
        (b"x", {"timestamp_granularities": ["word"]}, "not supported"),
    ],
)
def test_errors_name_their_cause(cluster, data, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(cluster, data, **fields)


def test_the_wrong_route_or_body_is_named(cluster):
    route = "/v1/audio/transcriptions"
    for response, cause in (
        (cluster.post(user("Hi")), route),
        (cluster.http.post(route, json={}), "multipart/form-data"),
        (cluster.http.post(route, content=b"x", headers={"content-type": "multipart/form-data; boundary=a"}), "form"),
        (cluster.http.post(route, files={"other": b"x"}), "file is required"),
    ):
        assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_the_terminal_the_page_and_a_batch_transcribe(cluster, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(audio(speech(SENTENCES[0])))
    text = cluster.openai.audio.transcriptions.create(model=cluster.model, file=path).text
    assert "to the park" in text and run(cluster, "chat", "--audio", path).stdout == text + "\n"
    with opened(cluster.url) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.locator("#files").set_input_files(path)
        assert ask(page, "") == text and page.locator(".span.decode").count() == 1
    subprocess.run(
        triptych("batch", "--url", cluster.url, "-i", tmp_path, "-o", output := tmp_path / "out.jsonl"), check=True
    )
    assert json.loads(output.read_text())["response"]["body"]["text"] == text
