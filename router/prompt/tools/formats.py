"""How each family of models writes a tool call. The names are those of vLLM's parsers, where it has one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import regex

from router.prompt.tools.readers import Reader, read_gemma, read_json, read_xml

_NAME = r"(?P<name>[\w.:/-]{1,128})"


@dataclass(frozen=True)
class ToolFormat:
    open: str
    head: regex.Pattern[str]
    """What leads from `open` to arguments in JSON. Such arguments are passed on as they are written."""
    end: regex.Pattern[str]
    read: Reader | None
    """For a call that does not begin with `head`. It gets all between `open` and `end`."""
    frame: Callable[[str], tuple[str, str]]
    """For a function's name, what stands between `open` and its JSON arguments, and what follows those."""
    separator: str | None
    """Between two calls. None if the model makes one at a time."""
    sign: str
    """A pattern that a template of this format prints for a call of `called`."""
    tags: tuple[str, ...]
    """What the model may have a token of its own for."""

    @property
    def is_tagged(self) -> bool:
        """If not, only the beginning of an answer can be a call."""
        return bool(self.tags)

    def write(self, name: str, arguments: str) -> str:
        before, after = self.frame(name)
        return self.open + before + arguments + after


HERMES = ToolFormat(
    open="<tool_call>",
    head=regex.compile(rf'\s*\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"arguments"\s*:\s*(?=\{{)'),
    end=regex.compile("</tool_call>|(?=<tool_call>)"),  # models leave out the closing tag between two calls
    read=read_json,
    frame=lambda name: (f'\n{{"name": "{name}", "arguments": ', "}\n</tool_call>"),
    separator="\n",
    sign=r'<tool_call>\s*\{"name": "called"',
    tags=("<tool_call>", "</tool_call>"),
)
_MISTRAL = ToolFormat(
    open="[TOOL_CALLS]",
    head=regex.compile(rf"\s*{_NAME}(\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{{)"),
    end=regex.compile(r"(?=\[TOOL_CALLS\])"),
    read=read_json,
    frame=lambda name: (f"{name}[ARGS]", ""),
    separator="",
    sign=r"\[TOOL_CALLS\]called\[",
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
TOOL_FORMATS = {
    "hermes": HERMES,
    # A schema can be enforced only on JSON. So such calls are written as Qwen's earlier models wrote them.
    "qwen3_xml": replace(HERMES, read=read_xml, sign=r"<tool_call>\s*<function=called>"),
    "llama3_json": ToolFormat(
        open="{",
        head=regex.compile(
            rf'\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{_NAME}"\s*,\s*"(parameters|arguments)"\s*:\s*(?=\{{)'
        ),
        end=regex.compile(";"),
        read=None,
        frame=lambda name: (f'"name": "{name}", "parameters": ', "}"),
        separator=None,
        sign=r'\{"name": "called", "parameters"',
        tags=(),
    ),
    "mistral": _MISTRAL,
    "mistral_json": replace(
        _MISTRAL,
        frame=lambda name: (f'[{{"name": "{name}", "arguments": ', "}]"),
        sign=r'\[TOOL_CALLS\] ?\[\{"name": "called"',
    ),
    "gemma4": ToolFormat(
        open="<|tool_call>",
        head=regex.compile(rf'call:{_NAME}(?=\{{")'),
        end=regex.compile(r"<tool_call\|>|(?=<\|tool_call>)"),
        read=read_gemma,
        frame=lambda name: (f"call:{name}", "<tool_call|>"),
        separator="",
        sign=r"<\|tool_call>call:called",
        tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
}
