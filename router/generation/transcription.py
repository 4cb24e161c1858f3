"""One recording's way to text. Each window is a sequence of its own, and several run at once."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np

from common.scheduling.sampling_params import SamplingParams
from router.deadlines.policy import Reservation
from router.errors import RequestError
from router.generation.detokenizer import Detokenizer
from router.generation.retry_loop import Answer, Generator
from router.prompt.speech_model import Sound, SpeechModel
from router.request import Piece, Prompt, SpeechRequest

_WINDOWS_IN_FLIGHT = 8
_WINDOW_TOKENS = 128  # of fast speech
_SILENT_BELOW = 3e-4  # -70 dBFS. Whisper makes words up for silence.

_Texts = asyncio.Queue[str | None]
"""A window's text, then None. It holds at most the window's tokens."""


class Transcription:
    def __init__(self, model: SpeechModel, generator: Generator, request: SpeechRequest, max_tokens: int) -> None:
        self.used_tokens = self.input_tokens = 0
        self._model = model
        self._generator = generator
        self._request = request
        self._max_tokens = max_tokens
        self._arrival_ns = request.qos.arrival_ns
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        try:
            self._language = model.prompts.language(request.language)
        except ValueError as error:
            raise RequestError(f"language: {error}", param="language") from error

    def reservations(self, sound: Sound) -> list[Reservation]:
        """One for each of the windows that run at once, and those that will follow in its place."""
        qos, rows = self._request.qos, self._model.prompts.rows
        counts = [len(range(lane, sound.windows, _WINDOWS_IN_FLIGHT)) for lane in range(_WINDOWS_IN_FLIGHT)]
        counts = [count for count in counts if count] or [1]
        return [
            Reservation(qos.tenant, qos.due_s, count * rows, count * rows, count * _WINDOW_TOKENS) for count in counts
        ]

    async def texts(self, sound: Sound, reservations: list[Reservation]) -> AsyncGenerator[str, None]:
        """Yields at least once."""
        running: deque[tuple[asyncio.Task[None], _Texts]] = deque()
        has_begun = False
        try:
            for index in range(sound.windows):
                for ahead in range(index + len(running), min(index + _WINDOWS_IN_FLIGHT, sound.windows)):
                    piece = self._model.piece(sound.window(ahead), self._request.qos.salt)
                    running.append(self._start(piece, ahead, reservations[ahead % _WINDOWS_IN_FLIGHT]))
                task, texts = running[0]
                while (text := await texts.get()) is not None:
                    text = text if has_begun else text.lstrip()
                    has_begun |= bool(text)
                    yield text
                await task
                running.popleft()
            yield ""
        finally:
            for task, _ in running:
                task.cancel()
            await asyncio.gather(*(task for task, _ in running), return_exceptions=True)

    def _start(self, piece: Piece, index: int, reservation: Reservation) -> tuple[asyncio.Task[None], _Texts]:
        texts: _Texts = asyncio.Queue()
        # Later windows count as later arrivals. Else an hour's recording would go before all that came after it.
        arrival_ns = self._arrival_ns + index if index < _WINDOWS_IN_FLIGHT else time.time_ns()
        task = asyncio.create_task(self._window(piece, arrival_ns, reservation, texts))
        task.add_done_callback(lambda _: texts.put_nowait(None))
        return task, texts

    async def _window(self, piece: Piece, arrival_ns: int, reservation: Reservation, texts: _Texts) -> None:
        if np.abs(np.frombuffer(piece.features.data, np.float32)).max() < _SILENT_BELOW:
            return
        prompts, request, language = self._model.prompts, self._request, self._language
        self.used_tokens += piece.rows  # now, because the request may be cancelled while this is encoded
        if language is None:  # the transcription then finds the audio in prefill's cache
            (language,) = [token async for token in self._tokens(piece, arrival_ns, reservation, *prompts.detection())]
        work = prompts.transcription(language, request.task, request.hint, request.temperature, self._seed)
        self.used_tokens += len(work[0]) - piece.rows
        self.input_tokens += len(work[0])
        detokenizer = Detokenizer(prompts.text)
        async with aclosing(self._tokens(piece, arrival_ns, reservation, *work)) as tokens:
            async for token in tokens:
                texts.put_nowait(detokenizer.add(token))
        texts.put_nowait(detokenizer.flush())

    async def _tokens(
        self, piece: Piece, arrival_ns: int, reservation: Reservation, token_ids: list[int], sampling: SamplingParams
    ) -> AsyncGenerator[int, None]:
        if len(token_ids) + sampling.max_tokens > self._max_tokens:
            raise RequestError("a node's --kv-cache-size is too small for one window of sound", status=500)
        answer = Answer(Prompt(self._model.id, token_ids, [(0, piece)], salt=self._request.qos.salt))
        async with aclosing(self._generator.tokens(answer, sampling, arrival_ns, reservation)) as tokens:
            async for token, _ in tokens:
                self._request.qos.claim.begin_answer()
                self.used_tokens += 1
                yield token
                if sampling.finish_reason(token, len(answer.token_ids)):
                    return
