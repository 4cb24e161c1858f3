"""The grammar, in llguidance's Lark notation, that a request's response format and tools demand."""

import json
from collections.abc import Mapping
from typing import Any

from router.prompt.tools import CLOSE, OPEN
from router.request import ChatRequest, Tool

# With free whitespace, a model that is kept from what it wants to say writes spaces until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def output_grammar(request: ChatRequest, tag_tokens: Mapping[str, int]) -> str | None:
    """`tag_tokens` has those tags that the model writes as one token."""
    answer = None if request.json_schema is None else _json(request.json_schema)
    tools = [tool for tool in request.tools if request.named_tool in (None, tool.name)]
    is_free = not request.must_call and request.parallel_calls and not any(tool.strict for tool in tools)
    if not tools or (is_free and not answer):
        return answer and f"start: {answer}"
    opening, closing = (f"<[{tag_tokens[tag]}]>" if tag in tag_tokens else json.dumps(tag) for tag in (OPEN, CLOSE))
    more = f'("\\n" {opening} call {closing})*' if request.parallel_calls and not request.named_tool else ""
    if request.must_call:
        start = f"{opening} calls"
    elif answer:
        start = f"{opening} calls | {answer}"
    elif OPEN in tag_tokens:
        start = f"TEXT ({opening} calls)?"
    else:
        start = f"TEXT | lead calls\nlead[lazy]: TEXT {opening}"
    calls = " | ".join(map(_call, tools))
    return f"start: {start}\ncalls: call {closing} {more}\ncall: {calls}\nTEXT: /(.|\\n)*/"


def _call(tool: Tool) -> str:
    head = f'\n{{"name": {json.dumps(tool.name)}, "arguments": '
    schema = tool.parameters or {"additionalProperties": False}
    return f'{json.dumps(head)} {_json({**schema, "type": "object"}, is_lenient=not tool.strict)} "}}\\n"'


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"
