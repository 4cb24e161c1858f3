"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field, WithJsonSchema
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import Send

from router.api.body_limits import BodyLimits
from router.api.endpoint import Endpoint
from router.api.events import EventStream
from router.api.qos import Urgency, http_qos
from router.api.replies import ErrorBody, Transcript, TranscriptDelta, TranscriptDone, WithTimeline
from router.api.timeline import TimelineOption
from router.errors import RequestError, cannot_store
from router.media.files import close_later
from router.request import SpeechRequest
from router.service import Service

_MAX_FIELDS = 32


class TranscriptionBody(Urgency, TimelineOption):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    file: Annotated[UploadFile, WithJsonSchema({"type": "string", "format": "binary"})]
    model: str
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"


class Transcriptions(Endpoint[TranscriptionBody]):
    """Turn speech into text with a Whisper model. A translation is in English."""

    body_type = TranscriptionBody
    body_media_type = "multipart/form-data"
    replies: ClassVar = {
        "application/json": Transcript,
        "text/plain": str,
        "text/event-stream": TranscriptDelta | TranscriptDone | ErrorBody,
    }

    def __init__(self, service: Service, admission: BodyLimits, task: Literal["transcribe", "translate"]) -> None:
        super().__init__(service, admission)
        self._task = task

    async def read(self, request: Request, held: ExitStack) -> TranscriptionBody:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError("the body must be multipart/form-data, with the fields file and model")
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
        return TranscriptionBody.model_validate({name: value for name, value in form.items() if value != ""})

    async def answer(self, body: TranscriptionBody, request: Request, send: Send) -> None:
        qos, timeline = http_qos(request, body.priority, body.deadline_s, body.cache_salt), body.start_timeline()
        speech = SpeechRequest(
            qos, body.model, body.file.file, self._task, body.language, body.prompt, body.temperature, body.seed
        )
        async with aclosing(self.service.transcribe(speech)) as steps:
            text, duration_s = await anext(steps)  # until then, a failure still gets its own status
            if body.stream:
                return await _stream(text, steps, send, timeline)
            text += "".join([more async for more, _ in steps])
        transcript: Transcript = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(duration_s)}}
        is_json = body.response_format == "json"
        response = JSONResponse({**transcript, **timeline()}) if is_json else PlainTextResponse(text)
        await response(request.scope, request.receive, send)


async def _stream(
    first: str, steps: AsyncGenerator[tuple[str, float], None], send: Send, timeline: Callable[[], WithTimeline]
) -> None:
    texts = []
    async with EventStream(send, timeline) as events:

        async def tell(text: str) -> None:
            if text:
                texts.append(text)
                events.add(TranscriptDelta(type="transcript.text.delta", delta=text))
                await events.flush()

        await tell(first)
        async for text, _ in steps:
            await tell(text)
        events.add({**TranscriptDone(type="transcript.text.done", text="".join(texts)), **timeline()})
