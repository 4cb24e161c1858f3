"""One recording's way to text. Its windows are independent, and several run at once."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator

from router.deadlines.policy import Reservation
from router.generation.segments import Segment
from router.generation.window_decoder import WindowDecoder
from router.prompt.speech_model import Sound
from router.request import Qos

_WINDOWS_IN_FLIGHT = 8
_WINDOW_TOKENS = 128  # of fast speech


class Transcription:
    def __init__(self, decoder: WindowDecoder, sound: Sound, qos: Qos, window_rows: int) -> None:
        self.duration_s = sound.duration_s
        self.usage = decoder.usage
        counts = Counter(index % _WINDOWS_IN_FLIGHT for index in range(max(1, len(sound.windows)))).values()
        self.reservations = [
            Reservation(qos.tenant, qos.due_s, count * window_rows, count * window_rows, count * _WINDOW_TOKENS)
            for count in counts
        ]
        """One for each of the windows that run at once, and those that will follow in its place."""
        self._decoder = decoder
        self._sound = sound
        self._arrival_ns = qos.arrival_ns
        self._tokens_by_language = Counter[str]()

    @property
    def language(self) -> str | None:
        """That of most of the text so far, or else the one that the client named."""
        return next((name for name, _ in self._tokens_by_language.most_common(1)), self._decoder.named_language)

    async def windows(self) -> AsyncGenerator[list[Segment], None]:
        """The segments of each window, in order."""
        running: deque[asyncio.Task[list[Segment]]] = deque()
        count = len(self._sound.windows)
        try:
            for index in range(count):
                running.extend(map(self._start, range(index + len(running), min(index + _WINDOWS_IN_FLIGHT, count))))
                segments = await running[0]
                running.popleft()
                for segment in segments:
                    self._tokens_by_language[segment.language] += len(segment.tokens)
                yield segments
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _start(self, index: int) -> asyncio.Task[list[Segment]]:
        # Later windows count as later arrivals. Else an hour's recording would go before all that came after it.
        arrival_ns = self._arrival_ns + index if index < _WINDOWS_IN_FLIGHT else time.time_ns()
        window, reservation = self._sound.windows[index], self.reservations[index % _WINDOWS_IN_FLIGHT]
        return asyncio.create_task(self._decoder.segments(self._sound, window, arrival_ns, reservation))
