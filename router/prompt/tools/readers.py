"""Each reads the whole text of a call, without its tags, and raises ValueError if it is none."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from transformers.utils.chat_parsing import parse_response

from router.request import Tool, ToolCall

Reader = Callable[[str, Mapping[str, Tool]], list[ToolCall]]

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>")
_OUTER_BREAKS = re.compile(r"\A\r?\n|\r?\n\Z")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_GEMMA_CALL = re.compile(r"call:([^{]+)(\{.*\})\s*", re.DOTALL)
# The library quotes only keys that are identifiers.
_GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*([^\s{}\[\],:"<]+)\s*:', re.DOTALL)
_GEMMA_DIALECT = {"string_delims": [['<|"|>', '<|"|>']]}
_GEMMA_ARGUMENTS = {"start_anchor": "\n", "fields": {"arguments": {"content": "json", "content_args": _GEMMA_DIALECT}}}


def read_json(text: str, _: Mapping[str, Tool]) -> list[ToolCall]:
    """One object or a list of them, whose keys may be in any order."""
    value, calls = msgspec.json.decode(text), []
    for each in value if isinstance(value, list) else [value]:
        match each:
            case {"name": str(name), **rest} if rest.keys() <= {"arguments", "id"}:
                calls.append(_call(name, rest.get("arguments") or {}))
            case _:
                raise ValueError("it is no call")
    return calls


def read_xml(text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Its values have no quotes, so only the tool's schema tells a number from a string."""
    if not (function := _FUNCTION.fullmatch(text)):
        return read_json(text, tools)
    name, (_, *written) = function[1], _PARAMETER.split(function[2])
    schema = (tools[name].parameters or {}) if name in tools else {}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    arguments = {}
    for key, rest in zip(written[::2], written[1::2], strict=True):
        closed = rest.rstrip()
        value = closed.removesuffix("</parameter>") if closed.endswith("</parameter>") else rest
        arguments[key] = _typed(_OUTER_BREAKS.sub("", value), _types(properties.get(key), schema))
    return [_call(name, arguments)]


def read_gemma(text: str, _: Mapping[str, Tool]) -> list[ToolCall]:
    if not (call := _GEMMA_CALL.fullmatch(text)):
        raise ValueError("it is no call")
    quoted = _GEMMA_STRING_OR_KEY.sub(lambda found: f'"{found[1]}":' if found[1] else found[0], call[2])
    return [_call(call[1], parse_response(quoted, _GEMMA_ARGUMENTS, prefix="").get("arguments", {}))]


def _call(name: str, arguments: object) -> ToolCall:
    return ToolCall(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


def _typed(text: str, types: list[object]) -> object:
    as_json = _PYTHON_CONSTANTS.get(text.strip(), text)
    if "string" not in types or ("null" in types and as_json == "null"):
        with suppress(ValueError):
            return msgspec.json.decode(as_json)
    return text


def _types(schema: object, root: dict[str, Any], is_referred: bool = False) -> list[object]:
    """The JSON types that a property may have. One reference is followed, as pydantic writes one for an enum."""
    match schema:
        case {"type": declared}:
            return declared if isinstance(declared, list) else [declared]
        case {"const": str()}:
            return ["string"]
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return ["string"]
        case {"anyOf": list(members)} | {"oneOf": list(members)} | {"allOf": list(members)}:
            return [type_ for member in members for type_ in _types(member, root, is_referred)]
        case {"$ref": str(path)} if isinstance(root.get("$defs"), dict) and not is_referred:
            return _types(root["$defs"].get(path.removeprefix("#/$defs/")), root, is_referred=True)
    return []
