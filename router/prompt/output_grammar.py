"""The grammar, in llguidance's Lark notation, that a request's response format and tools demand."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from common.engine.grammar import MAX_PROPERTIES
from router.prompt.tools import CLOSE, OPEN
from router.request import ChatRequest, Tool

# With free whitespace, a model that is kept from what it wants to say writes spaces until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_CHARACTERS = 256_000
_MAX_PROPERTIES_IN_ALL = 32_000  # over a request's choices. Each of them costs time in every step.


def output_grammar(request: ChatRequest, tag_tokens: Mapping[str, int]) -> str | None:
    """`tag_tokens` has those tags that the model writes as one token. Raises ValueError for schemas past a limit."""
    tools = [tool for tool in request.tools if request.named_tool in (None, tool.name)]
    is_free = not request.must_call and request.parallel_calls and not any(tool.strict for tool in tools)
    if is_free and request.json_schema is None:
        return None
    _check_size([request.json_schema, *(tool.parameters for tool in tools)], request.choices)
    answer = None if request.json_schema is None else _json(request.json_schema)
    if not tools:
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


def _check_size(schemas: list[Any], choices: int) -> None:
    if len(msgspec.json.encode(schemas)) > _MAX_CHARACTERS:
        raise ValueError(f"the schemas exceed {_MAX_CHARACTERS} characters")
    widest, most = _most_properties(schemas), min(MAX_PROPERTIES, _MAX_PROPERTIES_IN_ALL // choices)
    if widest > most:
        raise ValueError(
            f"an object has {widest} optional properties, and with {choices} choice(s) the limit is {most}"
        )


def _most_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_most_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    properties, required = schema.get("properties"), schema.get("required")
    required = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    return max(
        len(properties.keys() - required) if isinstance(properties, dict) else 0,
        _most_properties(list(schema.values())),
    )


def _call(tool: Tool) -> str:
    head = f'\n{{"name": {json.dumps(tool.name)}, "arguments": '
    schema = tool.parameters or {"additionalProperties": False}
    return f'{json.dumps(head)} {_json({**schema, "type": "object"}, is_lenient=not tool.strict)} "}}\\n"'


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"
