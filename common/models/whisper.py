"""Whisper: each window of up to 30 s is a piece, and a sequence of its own."""

import math
from collections.abc import Iterable
from contextlib import suppress

import torch
from tokenizers import Tokenizer
from transformers import GenerationConfig
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.models.family import Family
from common.models.features import spectrograms
from common.models.towers import load_parts
from common.models.weights import Weights
from common.models.whisper_shape import WhisperShape
from common.scheduling.sampling_params import LogitBias, SamplingParams
from common.wire import Tensor

_MULTILINGUAL_VOCABULARY = 51_865
_MAX_HINT_CHARACTERS = 8000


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
        self._end = self._ids["<|endoftext|>"]
        self._audio = [self._end] * shape.text_start
        self._text_tokens = shape.context - shape.text_start
        self._multilingual = shape.vocabulary >= _MULTILINGUAL_VOCABULARY
        codes: Iterable[str] = LANGUAGES if self._multilingual else ["en"]
        self._languages: dict[str, int] = {
            code: self._ids[f"<|{code}|>"] for code in codes if f"<|{code}|>" in self._ids
        }
        self._default_language: str | None = getattr(generation, "language", None) if self._multilingual else "en"
        banned = dict.fromkeys(generation.suppress_tokens or (), -math.inf)
        self._banned = LogitBias.of(banned) if banned else None
        self._banned_first = tuple(generation.begin_suppress_tokens or ())
        source = processor.tokenizer.backend_tokenizer
        self._plain = Tokenizer(source.model)  # without the added tokens, so that a hint's text stays text
        self._plain.pre_tokenizer, self._plain.decoder = source.pre_tokenizer, source.decoder

    def language(self, name: str | None) -> int | None:
        """The token for a code such as `de` or `de-CH`, or an English name. None asks for detection."""
        name = name or self._default_language
        if not name:
            return None
        code = TO_LANGUAGE_CODE.get(name.lower()) or name.lower().strip("<|>").replace("_", "-").partition("-")[0]
        if code not in self._languages:
            raise ValueError(f"the model does not know {name[:40]!r}. It knows {', '.join(sorted(self._languages))}")
        return self._languages[code]

    def detection(self) -> tuple[list[int], SamplingParams]:
        """A request whose one token is the language."""
        sampling = SamplingParams(1, temperature=0, allowed_tokens=tuple(self._languages.values()))
        return [*self._audio, self._ids["<|startoftranscript|>"]], sampling

    def transcription(
        self, language: int, task: str, hint: str, temperature: float, seed: int
    ) -> tuple[list[int], SamplingParams]:
        tokens = []
        if hint := hint.strip()[-_MAX_HINT_CHARACTERS:]:
            tokens = [self._ids["<|startofprev|>"], *self._plain.encode(f" {hint}").ids[1 - self._text_tokens // 2 :]]
        tokens.append(self._ids["<|startoftranscript|>"])
        if self._multilingual:
            tokens += [language, self._ids[f"<|{task}|>"]]
        tokens.append(self._ids["<|notimestamps|>"])
        return self._audio + tokens, SamplingParams(
            self._text_tokens - len(tokens),
            temperature,
            seed=seed,
            logit_bias=self._banned,
            min_tokens=1,
            banned_early_tokens=self._banned_first,
            stop_token_ids=frozenset([self._end]),
        )

    def text(self, tokens: list[int]) -> str:
        text: str = self._plain.decode([token for token in tokens if token < self._end])
        return text


class WhisperTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._encoder = load_parts(checkpoint, weights, compute, "encoder").encoder
        self._extractor = checkpoint.processor.feature_extractor
        self._compute = compute

    def __call__(self, features: list[Tensor]) -> list[torch.Tensor]:
        mels = upload(spectrograms(features, self._extractor), self._compute.device).to(self._compute.activation_dtype)
        return list(self._encoder(mels).last_hidden_state)


FAMILY = Family(WhisperTower, processor=None)
