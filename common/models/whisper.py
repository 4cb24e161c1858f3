"""Whisper: each window of up to 30 s is a piece, and a sequence of its own."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from tokenizers import Tokenizer
from transformers import GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.models.family import Family
from common.models.features import spectrograms
from common.models.towers import load_parts
from common.models.weights import Weights
from common.models.whisper_shape import WhisperShape
from common.scheduling.sampling_params import MAX_LOGPROBS, LogitBias, Logprobs, SamplingParams, TimestampRules

_MULTILINGUAL_VOCABULARY = 51_865
_MAX_HINT_CHARACTERS = 8000
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class WhisperPrompts:
    """The router's half. Every prompt begins with the places of the audio's rows (see `WhisperModel`)."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        shape, processor = WhisperShape(checkpoint), checkpoint.processor
        generation = GenerationConfig.from_model_config(checkpoint.config)
        with suppress(OSError):  # older checkpoints have no such file
            generation = GenerationConfig.from_pretrained(checkpoint.folder)
        self.rows = shape.audio_rows
        self.sample_rate: int = processor.feature_extractor.sampling_rate
        self.window_samples: int = processor.feature_extractor.n_samples
        self._ids: dict[str, int] = processor.tokenizer.get_added_vocab()
        self._start, self._end = self._ids["<|startoftranscript|>"], self._ids["<|endoftext|>"]
        self._no_timestamps = self._ids["<|notimestamps|>"]
        self._no_speech = self._no_timestamps - 1  # its name differs among checkpoints
        self._audio = [self._start] * shape.text_start  # never chosen, so a repetition penalty on it does no harm
        self._step_s = self.window_samples / self.sample_rate / self.rows
        zero = self._no_timestamps + 1  # older tokenizers do not list the timestamps
        latest_start = getattr(generation, "max_initial_timestamp_index", None)
        self._timestamps = TimestampRules(self._end, zero, zero + (self.rows if latest_start is None else latest_start))
        self._text_tokens = shape.context - shape.text_start
        self._multilingual = shape.vocabulary >= _MULTILINGUAL_VOCABULARY
        codes: Iterable[str] = LANGUAGES if self._multilingual else ["en"]
        self._languages: dict[str, int] = {
            code: self._ids[f"<|{code}|>"] for code in codes if f"<|{code}|>" in self._ids
        }
        self._default_language: str | None = getattr(generation, "language", None) if self._multilingual else "en"
        banned = dict.fromkeys(generation.suppress_tokens or (), -math.inf)
        self._banned = LogitBias.of(banned) if banned else None
        self._banned_if_timed = LogitBias.of(banned | {self._no_timestamps: -math.inf})
        self._banned_first = tuple(generation.begin_suppress_tokens or ())
        source = processor.tokenizer.backend_tokenizer
        self._plain = Tokenizer(source.model)  # without the added tokens, so that a hint's text stays text
        self._plain.pre_tokenizer = source.pre_tokenizer

    def languages(self, names: Sequence[str]) -> list[int]:
        """The tokens for codes such as `de` or `de-CH`, or for English names. With no name, all that may be spoken."""
        if not names and self._default_language:
            names = [self._default_language]
        return sorted({*map(self._language, names)} or self._languages.values())

    def _language(self, name: str) -> int:
        code = TO_LANGUAGE_CODE.get(name.lower()) or name.lower().strip("<|>").replace("_", "-").partition("-")[0]
        if code not in self._languages:
            raise ValueError(f"the model does not know {name[:40]!r}. It knows {', '.join(sorted(self._languages))}")
        return self._languages[code]

    def language_name(self, token: int) -> str:
        """In English and lower case, as OpenAI's API gives it."""
        return next(str(LANGUAGES[code]) for code, known in self._languages.items() if known == token)

    def detection(self, languages: Sequence[int]) -> tuple[list[int], SamplingParams]:
        """A request whose one token is the likeliest of these. Its logprobs give `no_speech_prob`."""
        sampling = SamplingParams(1, temperature=0, allowed_tokens=tuple(languages), logprobs=MAX_LOGPROBS)
        return [*self._audio, self._start], sampling

    def no_speech_prob(self, detection: Logprobs) -> float:
        """0 where twenty tokens are likelier."""
        return math.exp(dict(detection.best).get(self._no_speech, -math.inf))

    def hint(self, text: str) -> list[int]:
        """The tokens that make the model take `text` as said before."""
        if not (text := text.strip()[-_MAX_HINT_CHARACTERS:]):
            return []
        return [self._ids["<|startofprev|>"], *self._plain.encode(f" {text}").ids[1 - self._text_tokens // 2 :]]

    def transcription(
        self, language: int, task: str, hint: list[int], is_timed: bool
    ) -> tuple[list[int], SamplingParams]:
        tokens = [*hint, self._start]
        if self._multilingual:
            tokens += [language, self._ids[f"<|{task}|>"]]
        if not is_timed:
            tokens.append(self._no_timestamps)
        return self._audio + tokens, SamplingParams(
            self._text_tokens - len(tokens),
            logit_bias=self._banned_if_timed if is_timed else self._banned,
            min_tokens=1,
            banned_early_tokens=self._banned_first,
            stop_token_ids=frozenset([self._end]),
            timestamps=self._timestamps if is_timed else None,
            logprobs=0,
        )

    def time_s(self, token: int) -> float | None:
        """None unless the token is a timestamp."""
        return (token - self._timestamps.zero) * self._step_s if token >= self._timestamps.zero else None

    def spelling(self, token: int) -> bytes:
        """It may be only part of a character. Control tokens and timestamps have none."""
        characters = self._plain.id_to_token(token) if token < self._end else None
        return bytes(_BYTES[character] for character in characters or "")


class WhisperTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._encoder = load_parts(checkpoint, weights, compute, "encoder").encoder
        self._extractor = checkpoint.processor.feature_extractor
        self._compute = compute

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        mels = upload(spectrograms(features, self._extractor), self._compute.device).to(self._compute.activation_dtype)
        return list(self._encoder(mels).last_hidden_state)


FAMILY = Family(WhisperTower, processor=None)
