"""The bodies of OpenAI's completion requests, with the extensions that vLLM's clients send."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.requests import Request

from common.api.fields import MAX_MESSAGES, MaxTokens, Strict
from common.scheduling.sampling_params import MAX_LOGPROBS
from router.api.answer_formats import JsonObjectFormat, JsonSchemaFormat, StructuredOutputs, TextFormat, only_format
from router.api.messages import Message
from router.api.shared_fields import Effort, SamplingFields, TemplateVariables, chat_rendering
from router.api.timeline import TimelineOption
from router.api.tool_fields import MAX_TOOLS, AllowedToolChoice, FunctionTool, NamedTool, ToolMode, with_tools
from router.errors import refusal
from router.request import ChatRequest, Rendering

_MAX_CHOICES = 128
_TEXT_MAX_TOKENS = 16

_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(min_length=1, fail_fast=True)]
_Several = Field(min_length=1, max_length=_MAX_CHOICES)
_ResponseFormat = Annotated[TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")]


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """With `include_usage`, every chunk has the usage so far."""
    include_obfuscation: bool | None = None


class GenerationBody(SamplingFields, TimelineOption):
    max_tokens: MaxTokens | None = None
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    stream_options: StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    """The side that is cut off."""
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    user: str | None = None

    def rendering(self) -> Rendering:
        return Rendering()

    def to_request(self, request: Request) -> ChatRequest:
        shared = super().to_request(request)
        answer_format = only_format(
            self.response_format.internal("response_format") if self.response_format else None,
            self.structured_outputs.internal("structured_outputs") if self.structured_outputs else None,
        )
        rendering = replace(
            self.rendering(),
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )
        return replace(
            shared, max_tokens=self.max_tokens, n=self.n or 1, answer_format=answer_format, rendering=rendering
        )


class ChatCompletionBody(GenerationBody):
    ignored: ClassVar = SamplingFields.ignored | {"prediction", "prompt_cache_options"}
    neutral: ClassVar = SamplingFields.neutral | {
        "echo": False,
        "return_prompt_text": False,
        "functions": [],
        "function_call": "none",
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None
    tools: list[FunctionTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolMode | NamedTool | AllowedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=-1, lt=2**31)
    """-1 sets no limit."""
    include_reasoning: bool | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    documents: list[dict[str, str]] | None = Field(None, max_length=MAX_MESSAGES, fail_fast=True)
    mm_processor_kwargs: dict[str, Any] | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=16)] | None = None
    # These do not change the result.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    def rendering(self) -> Rendering:
        variables = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        return chat_rendering(
            self.chat_template_kwargs,
            self.continue_final_message,
            self.add_generation_prompt,
            documents=self.documents or None,
            **variables,
        )

    def to_request(self, request: Request) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        chat = replace(
            super().to_request(request),
            messages=[message.internal(index) for index, message in enumerate(self.messages)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            processor_kwargs=self.mm_processor_kwargs or {},
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            separates_reasoning=True,
            reasoning_budget=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
        )
        tools, parallel = [tool.function.internal() for tool in self.tools or ()], self.parallel_tool_calls is not False
        match self.tool_choice:
            case NamedTool(function=function):
                return with_tools(chat, tools, "required", [function.name], parallel=False)
            case AllowedToolChoice(allowed_tools=allowed):
                return with_tools(chat, tools, allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
            case mode:
                return with_tools(chat, tools, mode or "auto", None, parallel)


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
            raise refusal("best_of", "it is supported only if it equals n")
        if self.echo and self.logprobs is not None:
            raise refusal("echo", "logprobs of the prompt are not supported")
        if len(self.prompts) * (self.n or 1) > _MAX_CHOICES:
            raise refusal("n", f"all prompts together may have {_MAX_CHOICES} choices")
        shared = super().to_request(request)
        return replace(shared, texts=self.prompts, default_max_tokens=_TEXT_MAX_TOKENS, logprobs=self.logprobs)
