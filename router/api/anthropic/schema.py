"""The bodies of `POST /v1/messages` and its `count_tokens`."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from starlette.requests import Request

from common.api.fields import MAX_MESSAGES, MAX_PARTS, MaxTokens, Stops, Strict
from router.api.answer_formats import FlatSchemaFormat, Schema
from router.api.anthropic.content import TextBlock, Turn
from router.api.messages import or_bare_text
from router.api.shared_fields import Effort, SamplingFields, TemplateVariables, chat_rendering
from router.api.tool_fields import MAX_TOOLS, ToolMode, ToolName, with_tools
from router.errors import RequestError
from router.request import ChatMessage, ChatRequest, Tool

_NO_THREADS = "thread: this server keeps no conversations; send all messages each time"
_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class ClientTool(Strict):
    ignored: ClassVar = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})
    neutral: ClassVar = {"allowed_callers": ["direct"]}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    input_examples: list[dict[str, Any]] = Field([], max_length=64)
    strict: bool | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _of_the_client(cls, value: object) -> object:
        if value != "custom":
            raise ValueError("Anthropic's own tools are not supported, only tools that have an input_schema")
        return value

    def internal(self) -> Tool:
        examples = [f"For example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description or None, self.input_schema, bool(self.strict))


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    ignored: ClassVar = frozenset({"display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)


class OutputConfig(Strict):
    effort: Effort | None = None
    format: FlatSchemaFormat | None = None


class CountTokensBody(SamplingFields):
    ignored: ClassVar = SamplingFields.ignored | {
        *("metadata", "cache_control", "inference_geo", "speed", "diagnostics"),
        "context_management",  # a prompt that is too long gets its error either way
    }
    neutral: ClassVar = SamplingFields.neutral | {"mcp_servers": []}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[list[TextBlock], Field(max_length=MAX_PARTS), or_bare_text(TextBlock)] | None = None
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: FlatSchemaFormat | None = None
    """The earlier place of `output_config.format`."""
    max_tokens: MaxTokens | None = None
    """An answer ends sooner if the context does."""
    stop_sequences: Stops | None = None
    chat_template_kwargs: TemplateVariables | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    thread: dict[str, Any] | None = None
    """Refused, with the code on which Anthropic's clients go on without one."""

    def to_request(self, request: Request) -> ChatRequest:
        if self.thread:
            raise RequestError(_NO_THREADS, code="thread_unsupported_request", param="thread")
        system = "\n\n".join(block.text for block in self.system or ())
        messages = [ChatMessage("system", [system])] if system else []
        messages += (message for index, turn in enumerate(self.messages) for message in turn.messages(index))
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        thinks = self.thinking.type != "disabled" if self.thinking else None
        variables = {"enable_thinking": thinks, "reasoning_effort": self.output_config.effort}
        answer_format = self.output_config.format or self.output_format
        shared = super().to_request(request)
        chat = replace(
            shared,
            messages=messages,
            default_max_tokens=self.max_tokens,
            stop=self.stop_sequences or shared.stop,
            processor_kwargs=self.mm_processor_kwargs or {},
            rendering=chat_rendering(self.chat_template_kwargs, is_prefilled, None, **variables),
            answer_format=answer_format.internal("output_config.format") if answer_format else None,
            separates_reasoning=True,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )
        choice, tools = self.tool_choice, [tool.internal() for tool in self.tools]
        if choice.type == "tool":
            return with_tools(chat, tools, "required", [choice.name], parallel=False)
        return with_tools(chat, tools, _MODES[choice.type], None, parallel=not choice.disable_parallel_tool_use)


class MessagesBody(CountTokensBody):
    max_tokens: MaxTokens
    """An answer ends sooner if the context does."""
