"""Tools to offer, and a model that thinks, calls one, and answers from its result."""

import json

from support import tiny

CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
THOUGHT, REMARK, ARGUMENTS, ANSWER = "Which city? Oslo.", "I will look.", {"city": "Os}lo", "days": 2}, "It will rain."
THINKING = ["<think>", "\nWhich city?", " Oslo.\n", "</think>"]
CALLING = ["\n\nI will look.\n", "<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci']
CALLING += ['ty": "Os}lo", "days": 2}}\n', "</tool_call>"]


def save_agent(folder):
    return tiny.save_reciter(folder, [*THINKING, *CALLING], informed=["It will r", "ain."])


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def streamed(cluster, **request):
    with cluster.openai.chat.completions.stream(**request) as stream:
        return stream.until_done().current_completion_snapshot
