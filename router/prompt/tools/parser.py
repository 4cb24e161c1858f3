"""Splits a stream of text into content and tool calls. What only looks like a call stays content."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from router.prompt.tags import before_tag
from router.prompt.tools.formats import ToolFormat
from router.request import Tool

_LONGEST_END = 32
_CLOSERS = re.compile(r'\s*(,\s*("[^{}<]*)?)?[\s}\],]*')  # with further keys of the call's object, such as an id
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}  # which models forget inside a string


@dataclass(frozen=True)
class CallDelta:
    index: int
    name: str | None
    """Set in a call's first delta."""
    arguments: str


_Found = list[str | CallDelta] | None
"""None when a state needs more text."""


class CallParser:
    def __init__(self, form: ToolFormat, tools: Mapping[str, Tool]) -> None:
        self.calls = 0
        self._form, self._tools = form, tools
        self._buffer = self._opening = ""
        self._state: Callable[[bool], _Found] = self._in_text
        self._searched = 0
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def add(self, text: str, last: bool) -> list[str | CallDelta]:
        self._buffer += text
        deltas: list[str | CallDelta] = []
        while (found := self._state(last)) is not None:
            deltas += filter(None, found)
        return deltas

    def _take(self, length: int) -> str:
        taken, self._buffer, self._searched = self._buffer[:length], self._buffer[length:], 0
        return taken

    def _begin_call(self, name: str, arguments: str) -> CallDelta:
        self.calls += 1
        return CallDelta(self.calls - 1, name, arguments)

    def _in_text(self, last: bool) -> _Found:
        """Space before a tag is layout, and so is space after the last call."""
        text, tag, _ = self._buffer.partition(self._form.open)
        if text.strip() and not self._form.is_tagged:
            self._state = self._past_calls
            return []
        if tag:
            content = self._take(len(text.rstrip()))
            self._opening, self._state = self._take(len(text) - len(content) + len(tag)), self._in_head
            return [content]
        if not last:
            text = before_tag(text, self._form.open).rstrip()
        content = self._take(len(text.rstrip() if self.calls else text))
        return [content] if content else None

    def _past_calls(self, _: bool) -> _Found:
        return [self._take(len(self._buffer))] if self._buffer else None

    def _in_head(self, last: bool) -> _Found:
        head = self._form.head.match(self._buffer, partial=not last)
        if head and head.partial:
            return None
        if head and head["name"] in self._tools:
            self._take(head.end())
            self._state = self._in_arguments
            return [self._begin_call(head["name"], "")]
        self._state = self._in_whole_call if self._form.read else self._past_calls
        return [] if self._form.read else [self._opening]

    def _in_whole_call(self, last: bool) -> _Found:
        end = self._form.end.search(self._buffer, self._searched)
        if not end and not last:
            self._searched = max(0, len(self._buffer) - _LONGEST_END)
            return None
        body = _leading_json(self._buffer[: end.start()] if end else self._buffer)
        assert self._form.read
        with suppress(ValueError, RecursionError):
            calls = self._form.read(body, self._tools)
            if calls and all(call.name in self._tools for call in calls):
                self._take(len(body))
                self._state = self._in_tail
                return [self._begin_call(call.name, call.arguments) for call in calls]
        self._state = self._in_text
        return [self._opening + self._take(end.end() if end else len(self._buffer))]

    def _in_arguments(self, _: bool) -> _Found:
        written = []
        for character in self._buffer:
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
                written.append(_ESCAPES.get(character, character))
                continue
            self._in_string = character == '"'
            self._depth = 0 if character == "<" else self._depth + (character in "{[") - (character in "}]")
            written += character.strip("<")
            if not self._depth:
                self._state = self._in_tail
                break
        self._take(len(written))
        if written:
            return [CallDelta(self.calls - 1, None, "".join(written))]
        return None if self._depth else []

    def _in_tail(self, last: bool) -> _Found:
        """Drops what closes a call. Where the closing tag is missing, another call or content follows."""
        closers = _CLOSERS.match(self._buffer)
        assert closers
        end = self._form.end.match(self._buffer, closers.end())
        if not (end or last or len(self._buffer) > closers.end() + _LONGEST_END):
            return None
        self._take((end or closers).end())
        has_another = not end and self._form.is_tagged and self._buffer.startswith("{")
        self._opening, self._state = "", self._in_head if has_another else self._in_text
        return []


def _leading_json(text: str) -> str:
    """All of it, unless it begins with a JSON value."""
    with suppress(ValueError, RecursionError):
        return text[: json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]]
    return text
