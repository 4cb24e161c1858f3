"""Tells of tools in plain messages, for a model whose chat template has no calls that we can read."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby

from router.prompt.tools.formats import ToolFormat
from router.request import ChatMessage, Tool


def as_plain_messages(messages: list[ChatMessage], tools: Sequence[Tool], form: ToolFormat) -> list[ChatMessage]:
    plain: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            plain.append(as_user_message(run))
        else:
            plain += (_with_written_calls(message, form) for message in run)
    if tools:
        system = plain.pop(0).parts if plain[0].role == "system" else []
        plain.insert(0, ChatMessage("system", [*system, "\n\n" * any(system) + _introduction(tools, form)]))
    return plain


def as_user_message(results: Iterable[ChatMessage]) -> ChatMessage:
    tagged = (["<tool_response>", *result.parts, "</tool_response>"] for result in results)
    return ChatMessage("user", [part for parts in tagged for part in parts])


def _with_written_calls(message: ChatMessage, form: ToolFormat) -> ChatMessage:
    if not message.tool_calls:
        return message
    calls = "\n".join(form.write(call.name, call.arguments) for call in message.tool_calls)
    return ChatMessage(message.role, [*filter(None, message.parts), calls], reasoning=message.reasoning)


def _introduction(tools: Sequence[Tool], form: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool.description_for_model["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{form.write('NAME', 'JSON_OBJECT')}"
