"""Tools and the choice among them, as chat completions write them, and the checks that every API shares."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from common.api.fields import Strict
from router.errors import refusal
from router.request import ChatRequest, Tool

MAX_TOOLS = 512
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]


class Function(Strict):
    ignored: ClassVar = frozenset({"cache_control", "defer_loading"})

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def internal(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class FunctionTool(Strict):
    ignored: ClassVar = frozenset({"cache_control", "defer_loading"})

    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def with_tools(
    request: ChatRequest, tools: list[Tool], mode: ToolMode, allowed: Iterable[str] | None, parallel: bool
) -> ChatRequest:
    """`allowed` names the tools that may be called, unless all may."""
    names = frozenset(tool.name for tool in tools)
    allowed = names if allowed is None else frozenset(allowed)
    if len(names) < len(tools):
        raise refusal("tools", "two have the same name")
    if not allowed <= names or (mode == "required" and not allowed):
        raise refusal("tool_choice", "tools has no such function")
    if mode == "none" or not allowed:
        return request
    return replace(request, tools=tools, allowed_tools=allowed, must_call=mode == "required", parallel_calls=parallel)
