"""Subtitles for a long recording with pauses and noise, beside those of `transformers`' long-form decoding."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

from support import clips, recordings
from support.cluster import Cluster
from support.decoding import read_audio
from support.recordings import SENTENCES, Cue

REFERENCE_DECODING = {
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 1.35,  # of tokens, as its manual advises
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
    "condition_on_prev_tokens": False,
}


def voices(piper_model):
    """Each sentence's samples."""
    if not piper_model:
        return {text: clips.speech(text) for text in SENTENCES}
    with tempfile.TemporaryDirectory() as folder:
        command = ["piper", "-m", piper_model, "-d", folder, "--noise-scale", "0", "--noise-w-scale", "0"]
        subprocess.run(command, input="\n".join(SENTENCES).encode(), check=True, capture_output=True)
        files = sorted(Path(folder).iterdir())
        return {text: read_audio(file.read_bytes())[0] for text, file in zip(SENTENCES, files, strict=True)}


def triptych(cluster, wav):
    create = cluster.openai.audio.transcriptions.create
    return recordings.read_srt(create(model=cluster.model, file=wav, language="en", response_format="srt"))


def transformers(name, wav):
    processor = AutoProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = processor(clips.samples(wav), sampling_rate=clips.RATE, return_tensors="pt", **whole)
    torch.manual_seed(0)
    output = model.generate(**inputs, language="en", return_timestamps=True, return_segments=True, **REFERENCE_DECODING)
    return [
        Cue(float(each["start"]), float(each["end"]), processor.decode(each["tokens"], skip_special_tokens=True))
        for each in output["segments"][0]
    ]


def report(name, seed, cues, truth, started_s):
    took_s, errors_s = time.monotonic() - started_s, np.array(recordings.time_errors_s(cues, truth))
    said = sum(len(recordings.words(cue.text)) for cue in truth)
    wrong = recordings.wrong_words(" ".join(cue.text for cue in cues), truth)
    is_real = np.isfinite(errors_s)
    times = f"{(errors_s <= 1).sum()} of {len(cues)} | {errors_s[is_real].max():.2f} s | {(~is_real).sum()}"
    print(f"| {seed} | {name} | {wrong} of {said} | {times} | {took_s:.0f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one recording for each")
    parser.add_argument("--piper", help="a voice's .onnx file, for the command of piper-tts; else espeak-ng speaks")
    options = parser.parse_args()
    spoken = voices(options.piper)
    print("| Seed | | Wrong words | Cues within 1 s | Worst time | Invented cues | Took |\n" + "|---" * 7 + "|")
    with Cluster(options.model, prints_log=False) as cluster:
        cluster.up("--dtype", "float32")
        for seed in options.seeds:
            sound, truth = recordings.recording(spoken.get, 60 * options.minutes, seed)
            wav, started_s = clips.audio(sound), time.monotonic()
            report("Triptych", seed, triptych(cluster, wav), truth, started_s)
            started_s = time.monotonic()
            report("`transformers`", seed, transformers(options.model, wav), truth, started_s)


if __name__ == "__main__":
    main()
