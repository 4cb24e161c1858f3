"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from functools import partial
from itertools import chain
from typing import ClassVar

from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Send

from router.api.body_limits import BodyLimits
from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.replies import ErrorBody, WithTimeline
from router.api.transcript_replies import (
    Transcript,
    TranscriptDelta,
    TranscriptDone,
    deltas,
    described,
    duration_usage,
    logprobs,
    plain_text,
    srt,
    token_usage,
    vtt,
)
from router.api.transcription_schema import Task, TranscriptionBody
from router.errors import RequestError, cannot_store
from router.generation.segments import Segment
from router.generation.transcription import Transcription
from router.media.files import close_later
from router.service import Service

_MAX_FIELDS = 64
_TEXT_FORMATS = {"text": plain_text, "srt": srt, "vtt": vtt}


class Transcriptions(Endpoint[TranscriptionBody]):
    """Turn speech into text or subtitles with a Whisper model. A translation is in English."""

    body_type = TranscriptionBody
    body_media_type = "multipart/form-data"
    replies: ClassVar = {
        "application/json": Transcript,
        "text/plain": str,
        "text/event-stream": TranscriptDelta | TranscriptDone | ErrorBody,
    }

    def __init__(self, service: Service, admission: BodyLimits, task: Task) -> None:
        super().__init__(service, admission)
        self._task = task

    async def read(self, request: Request, held: ExitStack) -> TranscriptionBody:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError("the body must be multipart/form-data, with the field file")
        parser = MultiPartParser(request.headers, self.admission.upload(request), max_files=1, max_fields=_MAX_FIELDS)
        try:
            with self.admission.place(request.state.claim):
                form = await parser.parse()
        except (MultiPartException, FormParserError) as error:
            raise RequestError(f"the form cannot be read: {str(error)[:200]}") from error
        except OSError as error:
            raise cannot_store(error) from error
        if not isinstance(upload := form.get("file"), UploadFile):
            raise RequestError("file: an uploaded file is required", param="file")
        held.callback(close_later, upload.file)
        return TranscriptionBody.of(form)

    async def answer(self, body: TranscriptionBody, request: Request, send: Send) -> None:
        speech, timeline = body.to_request(request, self._task), body.start_timeline()
        async with self.service.transcribe(speech) as transcription, aclosing(transcription.windows()) as windows:
            if body.stream:
                return await _stream(body, transcription, windows, send, timeline)
            segments = [segment async for window in windows for segment in window]
        render = partial(self._response, body, transcription, segments, timeline())
        response = await self.service.resources.offload(speech.qos.tenant, transcription.usage.output_tokens, render)
        await response(request.scope, request.receive, send)

    def _response(
        self, body: TranscriptionBody, transcription: Transcription, segments: list[Segment], timeline: WithTimeline
    ) -> Response:
        if write := _TEXT_FORMATS.get(body.response_format):
            return PlainTextResponse(write(segments))
        transcript = Transcript(text=plain_text(segments), usage=duration_usage(transcription.duration_s))
        if body.response_format == "verbose_json":
            transcript["task"] = self._task
            transcript["language"] = "english" if self._task == "translate" else transcription.language or "unknown"
            transcript["duration"] = round(transcription.duration_s, 3)
            transcript["segments"] = described(segments)
        if body.include:
            transcript["logprobs"] = logprobs(token for segment in segments for token in segment.tokens)
        return JSONResponse({**transcript, **timeline})


async def _stream(
    body: TranscriptionBody,
    transcription: Transcription,
    windows: AsyncGenerator[list[Segment], None],
    send: Send,
    timeline: Callable[[], WithTimeline],
) -> None:
    """A window's text is sent when it is whole, since a retry may replace all of it."""
    first: list[Segment] = await anext(windows, [])  # until then, a failure still gets its status
    told: list[TranscriptDelta] = []
    async with EventStream(send, timeline) as events:

        async def tell(segments: list[Segment]) -> None:
            for text, tokens in chain.from_iterable(map(deltas, segments)):
                if text := text if told else text.lstrip():
                    delta = TranscriptDelta(type="transcript.text.delta", delta=text)
                    if body.include:
                        delta["logprobs"] = logprobs(tokens)
                    told.append(delta)
                    events.add(delta)
            await events.flush()

        await tell(first)
        async for segments in windows:
            await tell(segments)
        done = TranscriptDone(type="transcript.text.done", text="".join(delta["delta"] for delta in told))
        if body.include:
            done["logprobs"] = [entry for delta in told for entry in delta["logprobs"]]
        if body.stream_include_usage:
            done["usage"] = token_usage(transcription.usage)
        events.add({**done, **timeline()})
