"""Tells of tools in plain messages, for a model whose chat template has no tagged calls."""

import json
from collections.abc import Sequence

from router.prompt.tools import CLOSE, OPEN
from router.request import ChatMessage, MediaRef, Tool


def as_plain_messages(messages: list[ChatMessage], tools: Sequence[Tool]) -> list[ChatMessage]:
    plain: list[ChatMessage] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            parts: list[str | MediaRef] = ["<tool_response>", *message.parts, "</tool_response>"]
            earlier = plain.pop().parts if previous and previous.role == "tool" else []  # templates want turns
            plain.append(ChatMessage("user", [*earlier, *parts]))
        elif message.tool_calls:
            calls = "\n".join(_call(json.dumps(call.name), call.arguments) for call in message.tool_calls)
            plain.append(ChatMessage(message.role, [*filter(None, message.parts), calls]))
        else:
            plain.append(message)
    if tools:
        system = plain.pop(0).parts if plain[0].role == "system" else []
        plain.insert(0, ChatMessage("system", [*system, _introduction(tools)]))
    return plain


def _introduction(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps(tool.description_for_model["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{_call('NAME', 'JSON_OBJECT')}"


def _call(name: str, arguments: str) -> str:
    return f'{OPEN}\n{{"name": {name}, "arguments": {arguments}}}\n{CLOSE}'
