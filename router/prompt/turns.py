"""Rearranges a conversation into turns that its template prints whole.

Templates drop a second system message, or the text beside a tool call, without a word. Others refuse two user messages
in a row. What one can do is found out by trying, and a conversation that it can print is left as it is.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from router.prompt.tools.prompt import as_user_message
from router.request import ChatMessage, MediaRef, ToolCall

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def sample(turns: str) -> list[ChatMessage]:
    """A message for each word: the initial of its role, and a digit for each call that it makes or answers."""
    messages = []
    for number, (role, *calls) in enumerate(map(list, turns.split())):
        message, ids = ChatMessage(_ROLES[role], [f"said{number}x"]), [f"callid00{digit}" for digit in calls]
        if role == "t":
            messages.append(replace(message, tool_call_id=ids[0]))
        else:
            messages.append(replace(message, tool_calls=[ToolCall("called", f'{{"a": "{id_}"}}', id_) for id_ in ids]))
    return messages


def without_call_text(messages: list[ChatMessage]) -> list[ChatMessage]:
    return [replace(message, parts=[""]) if message.tool_calls else message for message in messages]


class Turns:
    def __init__(self, prints: Callable[[list[ChatMessage]], bool], has_calls: bool) -> None:
        self._takes_system = prints(sample("s u a u"))
        self._takes_several_system = prints(sample("s s u"))
        self._takes_later_system = prints(sample("u a s u")) and prints(sample("s u s"))
        self._takes_repeated_roles = prints(sample("u u a a u"))
        self._takes_call_text = not has_calls or prints(sample("u a1 t1"))
        self._takes_several_calls = not has_calls or prints(without_call_text(sample("u a12 t1 t2")))
        self._takes_stray_results = not has_calls or prints(sample("u a t1"))

    def fit(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        leading = list(takewhile(lambda message: message.role == "system", messages))
        rest = list(self._fit_calls(messages[len(leading) :]))
        if not self._takes_later_system:  # where it stands, so that the turns before it stay in the cache
            rest = list(map(_from_user, rest))
        if len(leading) > 1 and not self._takes_several_system:
            leading = [_merged(leading)]
        messages = (leading if self._takes_system else list(map(_from_user, leading))) + rest
        if self._takes_repeated_roles:
            return messages
        runs = ((role, list(run)) for role, run in groupby(messages, lambda message: message.role))
        return [each for role, run in runs for each in (run if role == "tool" or len(run) == 1 else [_merged(run)])]

    def _fit_calls(self, messages: list[ChatMessage]) -> Iterator[ChatMessage]:
        for message, results in _with_results(messages):
            if not (message and message.tool_calls):
                yield from [message] if message else []
                yield from results if self._takes_stray_results or not results else [as_user_message(results)]
                continue
            if any(message.parts) and not self._takes_call_text:
                yield replace(message, tool_calls=())
                message = replace(message, parts=[""], reasoning="")
            yield from [message, *results] if self._takes_several_calls else _one_by_one(message, results)


def _with_results(messages: list[ChatMessage]) -> list[tuple[ChatMessage | None, list[ChatMessage]]]:
    """Each message with the tools' results that follow it."""
    turns: list[tuple[ChatMessage | None, list[ChatMessage]]] = [(None, [])]
    for message in messages:
        if message.role == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _one_by_one(message: ChatMessage, results: list[ChatMessage]) -> Iterator[ChatMessage]:
    places = {call.id: place for place, call in enumerate(message.tool_calls)}
    results = sorted(results, key=lambda result: places.get(result.tool_call_id or "", len(places)))
    for place, call in enumerate(message.tool_calls):
        yield ChatMessage("assistant", [""], [call]) if place else replace(message, tool_calls=[call])
        yield from results[place : place + 1]
    yield from results[len(message.tool_calls) :]


def _from_user(message: ChatMessage) -> ChatMessage:
    return replace(message, role="user") if message.role == "system" else message


def _merged(run: list[ChatMessage]) -> ChatMessage:
    parts = _joined(part for message in run for part in message.parts if part)
    calls = [call for message in run for call in message.tool_calls]
    return replace(run[-1], parts=parts, tool_calls=calls, reasoning="".join(message.reasoning for message in run))


def _joined(parts: Iterable[str | MediaRef]) -> list[str | MediaRef]:
    joined: list[str | MediaRef] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            joined.append("\n\n".join(map(str, run)))
        else:
            joined += run
    return joined
