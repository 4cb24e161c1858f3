"""The body of `POST /v1/responses`."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from starlette.requests import Request

from common.api.fields import MAX_MESSAGES, MaxTokens, Strict
from router.api.answer_formats import FlatSchemaFormat, JsonObjectFormat, StructuredOutputs, TextFormat, only_format
from router.api.responses.items import NO_STATE, Item, as_messages
from router.api.shared_fields import Effort, SamplingFields, TemplateVariables, chat_rendering
from router.api.tool_fields import MAX_TOOLS, Function, ToolMode, with_tools
from router.errors import refusal
from router.request import ChatMessage, ChatRequest

_LOGPROBS = "message.output_text.logprobs"


class FlatFunction(Function):
    ignored: ClassVar = Function.ignored | {"output_schema"}
    neutral: ClassVar = {"allowed_callers": ["direct"]}

    type: Literal["function"]


class FunctionChoice(Strict):
    type: Literal["function"]
    name: str


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice] = Field(max_length=MAX_TOOLS)


class TextOptions(Strict):
    format: Annotated[TextFormat | JsonObjectFormat | FlatSchemaFormat, Field(discriminator="type")] = TextFormat(
        type="text"
    )
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Strict):
    ignored: ClassVar = frozenset({"summary", "generate_summary"})  # the reasoning itself is given
    neutral: ClassVar = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class ResponsesBody(SamplingFields):
    ignored: ClassVar = SamplingFields.ignored | {
        *("store", "user", "safety_identifier", "stream_options", "client_metadata"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        "max_tool_calls",  # of built-in tools
        "truncation",  # a prompt that is too long gets its error either way
    }
    neutral: ClassVar = SamplingFields.neutral | {
        "background": False,
        "top_logprobs": 0,
        "context_management": [],
        "include_reasoning": True,
        "enable_response_messages": False,
    }

    input: list[Item] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: list[Annotated[FlatFunction, Field(discriminator="type")]] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | FunctionChoice | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateVariables | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    include: list[str] = Field([], max_length=64)
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=16)
    previous_response_id: str | None = None
    """Refused, since no responses are kept."""
    conversation: Any = None
    """Refused likewise."""

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _bare_text(cls, value: object) -> object:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    def to_request(self, request: Request) -> ChatRequest:
        if self.previous_response_id or self.conversation:
            raise refusal("previous_response_id" if self.previous_response_id else "conversation", NO_STATE)
        if _LOGPROBS in self.include:
            raise refusal("include", f"{_LOGPROBS} is not supported; chat completions give logprobs")
        instructions = [ChatMessage("system", [self.instructions])] if self.instructions else []
        variables = {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}
        formats = self.text.format.internal("text.format"), self.structured_outputs.internal("structured_outputs")
        chat = replace(
            super().to_request(request),
            messages=[*instructions, *as_messages(self.input)],
            max_tokens=self.max_output_tokens,
            processor_kwargs=self.mm_processor_kwargs or {},
            rendering=chat_rendering(self.chat_template_kwargs, False, None, **variables),
            answer_format=only_format(*formats),
            separates_reasoning=True,
        )
        tools, parallel = [tool.internal() for tool in self.tools], self.parallel_tool_calls
        match self.tool_choice:
            case FunctionChoice(name=name):
                return with_tools(chat, tools, "required", [name], parallel=False)
            case AllowedFunctions(mode=allowed_mode, tools=allowed):
                return with_tools(chat, tools, allowed_mode, [tool.name for tool in allowed], parallel)
            case mode:
                return with_tools(chat, tools, mode, None, parallel)
