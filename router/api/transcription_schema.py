"""The form of OpenAI's transcription and translation requests, with the extensions that vLLM's clients send."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, WithJsonSchema
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request

from common.api.fields import MaxTokens, Penalty, Temperature, TopP
from router.api.qos import Urgency, http_qos
from router.api.shared_fields import MinP, RepetitionPenalty, Seed, TopK
from router.api.timeline import TimelineOption
from router.errors import refusal
from router.request import SpeechRequest

Task = Literal["transcribe", "translate"]

_LISTS = {"timestamp_granularities", "include", "languages", "keywords"}
_SAMPLING_FIELDS = {"top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")


class TranscriptionBody(Urgency, TimelineOption):
    """A list is a repeated field, whose name may end in `[]`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    file: Annotated[UploadFile, WithJsonSchema({"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    languages: list[str] = Field(default_factory=list)
    """Each window's language is detected among these."""
    to_language: str | None = None
    """Only English, in a translation."""
    prompt: str = ""
    keywords: list[str] = Field(default_factory=list)
    """They join the prompt, as `hotwords` does."""
    hotwords: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    """`word` is refused."""
    include: list[Literal["logprobs"]] = Field(default_factory=list)
    stream: bool = False
    stream_include_usage: bool = False
    temperature: Temperature = 0
    seed: Seed | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_completion_tokens: MaxTokens | None = None
    """For each window."""
    # Only at these values.
    chunking_strategy: Literal["auto"] = "auto"
    chunking_type: Literal["server_vad"] | None = Field(None, alias="chunking_strategy[type]")
    n: int = Field(1, ge=1, le=1)
    use_beam_search: bool = False
    watermarking: bool = False
    stream_continuous_usage_stats: bool = False
    vllm_xargs: Literal["{}"] | None = None
    # These do not change the result.
    length_penalty: float | None = None
    include_stop_str_in_output: bool | None = None
    user: str | None = None

    @classmethod
    def of(cls, form: FormData) -> Self:
        fields: dict[str, object] = {}
        lists: dict[str, list[object]] = {}
        for key, value in form.multi_items():
            if value == "":
                continue
            if (name := key.removesuffix("[]")) in _LISTS:
                lists.setdefault(name, []).append(value)
            else:
                fields[key] = value
        return cls.model_validate({**fields, **lists})

    def to_request(self, request: Request, task: Task) -> SpeechRequest:
        self._check(task)
        vocabulary = ", ".join(filter(None, [*self.keywords, self.hotwords]))
        return SpeechRequest(
            qos=http_qos(request, self.priority, self.deadline_s, self.cache_salt),
            model=self.model,
            file=self.file.file,
            task=task,
            languages=[self.language] if self.language else self.languages,
            hint=f"{vocabulary}. {self.prompt}" if vocabulary else self.prompt,
            is_timed=self.response_format in _TIMED_FORMATS,
            temperature=self.temperature,
            seed=self.seed,
            sampling=self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
            max_tokens=self.max_completion_tokens,
        )

    def _check(self, task: Task) -> None:
        for name in ("use_beam_search", "watermarking", "stream_continuous_usage_stats"):
            if getattr(self, name):
                raise refusal(name, "only false is supported")
        if "word" in self.timestamp_granularities:
            raise refusal("timestamp_granularities", "word times are not supported; ask for segment")
        if self.language and self.languages:
            raise refusal("languages", "send either it or language")
        if self.to_language and (task != "translate" or self.to_language.lower() not in ("en", "english")):
            raise refusal("to_language", "the model translates only into English, at /v1/audio/translations")
        if self.stream and self.response_format in _TIMED_FORMATS:
            raise refusal("stream", f"a stream has no times, so response_format cannot be {self.response_format}")
        if self.include and not (self.stream or self.response_format in ("json", "verbose_json")):
            raise refusal("include", f"the format {self.response_format} has no place for logprobs")
