"""One window's way to segments, as in Whisper's reference decoding: detect, decode, try again, and go on."""

import secrets
from contextlib import aclosing
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from common.api.fields import Usage
from common.scheduling.sampling_params import SamplingParams
from router.deadlines.policy import Reservation
from router.errors import RequestError
from router.generation.retry_loop import Answer, Generator
from router.generation.segments import (
    DOUBTFUL_NO_SPEECH_PROB,
    Decoding,
    Segment,
    Token,
    best_of,
    is_endless,
    is_finished,
    narrowed,
    split,
    text_of,
)
from router.media.voice_activity import Interval
from router.prompt.speech_model import Sound, SpeechModel, Window
from router.request import Piece, Prompt, SpeechRequest

_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_PASSES = 4
_LONG_PAUSE_S = 4.0
_LONGEST_EDGE_S, _MARGIN_S = 2.0, 0.5


@dataclass(frozen=True)
class _Clip:
    """What the model hears of a window, and that work's place in the queues."""

    piece: Piece
    arrival_ns: int
    reservation: Reservation


class WindowDecoder:
    """For all windows of one request."""

    def __init__(self, model: SpeechModel, generator: Generator, request: SpeechRequest, max_tokens: int) -> None:
        self.usage = Usage()
        self._model = model
        self._prompts = prompts = model.prompts
        self._generator = generator
        self._request = request
        self._max_tokens = max_tokens
        self._hint = prompts.hint(request.hint)
        self._temperatures = [request.temperature, *(t for t in _RETRY_TEMPERATURES if t > request.temperature)]
        self._seed = request.seed or 0  # whoever asks for no randomness gets the same text each time, retries or not
        if request.seed is None and request.temperature:
            self._seed = secrets.randbits(63)
        try:
            self._languages = prompts.languages(request.languages)
        except ValueError as error:
            param = "language" if len(request.languages) < 2 else "languages"
            raise RequestError(f"{param}: {error}", param=param) from error
        self.named_language = prompts.language_name(self._languages[0]) if len(self._languages) == 1 else None

    async def segments(self, sound: Sound, window: Window, arrival_ns: int, reservation: Reservation) -> list[Segment]:
        """The model may stop at a segment that it cannot finish. A further pass then begins there.

        A segment that reaches across a long pause has often lost words. Then each side is decoded alone.
        """

        async def of(extent: Interval, languages: list[int], passes_left: int) -> list[Segment]:
            if not (heard := _trimmed(extent, window.activity)):
                return []
            piece = self._model.piece(sound.samples(heard, window.gain), self._request.qos.salt)
            clip = _Clip(piece, arrival_ns, reservation)
            language, no_speech_prob = await self._detect(clip, languages)
            is_noise = no_speech_prob > DOUBTFUL_NO_SPEECH_PROB and window.lacks_vowels
            if is_noise or not (decoding := await self._decode(clip, language, no_speech_prob)):
                return []
            runs, segments = list(split(decoding.tokens)), []
            goes_on = passes_left and len(runs) > 1 and not is_finished(runs[-1])
            rest = [Interval(_extent_of(runs[-2], heard).end_s, heard.end_s)] if goes_on else []
            for run in runs[:-1] if goes_on else runs:
                if not (text_of(run).strip() and (said := narrowed(_extent_of(run, heard), window.activity))):
                    continue
                if passes_left and self._request.is_timed and (cut_s := _long_pause_s(said, window.activity)):
                    rest = [Interval(_extent_of(run, heard).start_s, cut_s), Interval(cut_s, heard.end_s)]
                    break
                segments.append(Segment(said, run, self._prompts.language_name(language), decoding, heard.start_s))
            for each in rest:
                segments += await of(each, [language], passes_left - 1)
            return segments

        return await of(window.extent, self._languages, 0 if self._request.max_tokens else _MAX_PASSES - 1)

    async def _detect(self, clip: _Clip, languages: list[int]) -> tuple[int, float]:
        """The language, and the odds that nobody speaks. What follows finds the audio in prefill's cache."""
        self.usage.input_tokens += clip.piece.rows  # now, because the request may be cancelled while this is encoded
        (language,) = await self._generate(clip, *self._prompts.detection(languages))
        return language.id, self._prompts.no_speech_prob(language.logprobs)

    async def _decode(self, clip: _Clip, language: int, no_speech_prob: float) -> Decoding | None:
        """None if it is no speech."""
        prompts, request = self._prompts, self._request
        token_ids, sampling = prompts.transcription(language, request.task, self._hint, request.is_timed)
        max_tokens = min(sampling.max_tokens, request.max_tokens or sampling.max_tokens)
        sampling = replace(sampling, max_tokens=max_tokens, **request.sampling)
        failed: list[Decoding] = []
        for temperature in self._temperatures:
            self.usage.input_tokens += len(token_ids) - (0 if failed else clip.piece.rows)
            draw = replace(sampling, temperature=temperature, seed=self._seed ^ len(failed))
            tokens = await self._generate(clip, token_ids, draw)
            decoding = Decoding(tokens, tokens[-1].id not in sampling.stop_token_ids, temperature, no_speech_prob)
            if decoding.is_no_speech:
                return None
            if not (decoding.loops or decoding.is_unlikely):
                return decoding
            failed.append(decoding)
            if not failed[0].loops:  # the reference would go on, but a random draw is seldom better, and costs as much
                break
        return best_of(failed)

    async def _generate(self, clip: _Clip, token_ids: list[int], sampling: SamplingParams) -> list[Token]:
        if len(token_ids) + sampling.max_tokens > self._max_tokens:
            raise RequestError("a node's --kv-cache-size is too small for one window of sound", status=500)
        answer = Answer(Prompt(self._model.id, token_ids, [(0, clip.piece)], salt=self._request.qos.salt))
        output = []
        async with aclosing(self._generator.tokens(answer, sampling, clip.arrival_ns, clip.reservation)) as tokens:
            async for token, logprobs in tokens:
                assert logprobs is not None
                self._request.qos.claim.begin_answer()
                self.usage.output_tokens += 1
                output.append(Token(token, logprobs, self._prompts.spelling(token), self._prompts.time_s(token)))
                if sampling.finish_reason(token, len(output)) or is_endless(output):
                    break
        return output


def _trimmed(extent: Interval, activity: list[Interval]) -> Interval | None:
    """Without a long pause at either end, for which the model would make words up. None if all is pause."""
    if not (active := narrowed(extent, activity)):
        return None
    start_s = active.start_s - _MARGIN_S if active.start_s - extent.start_s > _LONGEST_EDGE_S else extent.start_s
    end_s = active.end_s + _MARGIN_S if extent.end_s - active.end_s > _LONGEST_EDGE_S else extent.end_s
    return Interval(start_s, end_s)


def _long_pause_s(extent: Interval, activity: list[Interval]) -> float | None:
    """The middle of the first one inside it."""
    for before, after in pairwise(run for run in activity if run.overlap_s(extent)):
        if after.start_s - before.end_s > _LONG_PAUSE_S:
            return (before.end_s + after.start_s) / 2
    return None


def _extent_of(run: list[Token], heard: Interval) -> Interval:
    """Where a timestamp is missing, the run reaches to that end of what was heard."""
    start_s, end_s = run[0].time_s or 0, run[-1].time_s or heard.length_s
    return Interval(min(start_s, heard.length_s), min(end_s, heard.length_s)).shifted(heard.start_s)
