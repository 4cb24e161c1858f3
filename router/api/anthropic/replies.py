"""The shapes of the Messages API's replies."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextContent(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingContent(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


Content = TextContent | ThinkingContent | ToolUseContent


class MessageUsage(TypedDict):
    input_tokens: int
    """Without those read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Ending(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AssistantMessage(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    system_fingerprint: str
    content: list[Content]
    usage: MessageUsage


class MessageEvent(TypedDict):
    """Its other fields depend on its type, as in Anthropic's API."""

    type: str


class TokenCount(TypedDict):
    input_tokens: int


class AnthropicError(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]
    """It has the `error_code`."""


class AnthropicErrorBody(TypedDict):
    type: Literal["error"]
    error: AnthropicError
