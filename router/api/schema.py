"""The bodies of OpenAI's completion requests, with the extensions that vLLM's clients send."""

from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator
from starlette.requests import Request

from common.api.fields import MAX_MESSAGES, MaxTokens, Penalty, Stops, Strict, Temperature, TopP
from common.scheduling.sampling_params import MAX_LOGPROBS, LogitBias
from router.api.messages import Message
from router.api.qos import Urgency, http_qos
from router.api.timeline import TimelineOption
from router.errors import RequestError
from router.request import ChatRequest, Tool

_SAMPLING_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
}
_MAX_CHOICES = 128
_MAX_VOCABULARY = 2**21
_BIAS_SLICE = 10_000
_TEXT_MAX_TOKENS = 16
_TIERS = {"flex": "background", "priority": "interactive"}

_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(min_length=1, fail_fast=True)]
_Bias = dict[Annotated[int, Field(ge=0, lt=_MAX_VOCABULARY)], Annotated[float, Field(ge=-100, le=100)]]
_Several = Field(min_length=1, max_length=_MAX_CHOICES)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """With `include_usage`, every chunk has the usage so far."""
    include_obfuscation: bool | None = None


class TextFormat(Strict):
    type: Literal["text"]


class JsonObjectFormat(Strict):
    type: Literal["json_object"]


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool | None = None
    """A schema is enforced either way."""


class JsonSchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class Function(Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class GenerationBody(Urgency, TimelineOption):
    model: str
    max_tokens: MaxTokens | None = None
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: _Bias | None = None
    ignore_eos: bool | None = None
    response_format: Annotated[TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    return_token_ids: bool | None = None
    service_tier: str | None = None
    """`flex` is the background priority, and `priority` the interactive one."""
    user: str | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops | None)
    @classmethod
    def _bare_stop(cls, value: object) -> object:
        return ([value] if value else []) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="wrap")
    @classmethod
    def _in_slices(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Other threads can run between two."""
        if not isinstance(value, dict):
            return validate(value)
        bias, entries = dict[int, float](), iter(value.items())
        while part := dict(islice(entries, _BIAS_SLICE)):
            bias |= validate(part)
        return bias

    @field_validator("top_k")
    @classmethod
    def _all_tokens(cls, value: int) -> int:
        return max(0, value)

    def to_request(self, request: Request) -> ChatRequest:
        schema = {"type": "object"} if isinstance(self.response_format, JsonObjectFormat) else None
        if isinstance(self.response_format, JsonSchemaFormat):
            schema = self.response_format.json_schema.schema_
        sampling = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.logit_bias:
            sampling["logit_bias"] = LogitBias.of(self.logit_bias)
        return ChatRequest(
            qos=http_qos(
                request, self.priority or _TIERS.get(self.service_tier or ""), self.deadline_s, self.cache_salt
            ),
            model=self.model,
            messages=[],
            max_tokens=self.max_tokens,
            sampling=sampling,
            stop=self.stop or [],
            ignore_eos=bool(self.ignore_eos),
            n=self.n or 1,
            json_schema=schema,
        )


class ChatCompletionBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None
    tools: list[FunctionTool] | None = Field(None, max_length=512)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=16)] | None = None
    # These do not change the result.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    def to_request(self, request: Request) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise _refusal("top_logprobs", "it needs logprobs to be true")
        functions = [tool.function for tool in self.tools or () if self.tool_choice != "none"]
        names = {function.name for function in functions}
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        must_call = named is not None or self.tool_choice == "required"
        if len(names) < len(functions):
            raise _refusal("tools", "two have the same name")
        if must_call and not (names if named is None else named in names):
            raise _refusal("tool_choice", "tools has no such function")
        return replace(
            super().to_request(request),
            messages=[message.internal(index) for index, message in enumerate(self.messages)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            processor_kwargs=self.mm_processor_kwargs or {},
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            tools=[Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions],
            must_call=must_call,
            named_tool=named,
            parallel_calls=self.parallel_tool_calls is not False,
        )


class CompletionBody(GenerationBody):
    prompt: str | _TokenIds | Annotated[list[str], _Several] | Annotated[list[_TokenIds], _Several] = Field(
        union_mode="left_to_right"
    )
    logprobs: _TopCount | None = None
    echo: bool | None = None
    best_of: int | None = None
    """Only if it equals `n`."""
    suffix: Literal[""] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def to_request(self, request: Request) -> ChatRequest:
        if self.best_of not in (None, self.n or 1):
            raise _refusal("best_of", "it is supported only if it equals n")
        if self.echo and self.logprobs is not None:
            raise _refusal("echo", "logprobs of the prompt are not supported")
        if len(self.prompts) * (self.n or 1) > _MAX_CHOICES:
            raise _refusal("n", f"all prompts together may have {_MAX_CHOICES} choices")
        shared = super().to_request(request)
        return replace(shared, texts=self.prompts, default_max_tokens=_TEXT_MAX_TOKENS, logprobs=self.logprobs)


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param}: {reason}", param=param)
