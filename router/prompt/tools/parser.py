"""Splits a stream of text into content and tool calls. What only looks like a call stays content."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from router.prompt.tools import CLOSE, OPEN

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_END = re.compile(f"{CLOSE}|(?={OPEN})")  # models leave out the closing tag between two calls


@dataclass(frozen=True)
class CallDelta:
    index: int
    name: str | None
    """Set in a call's first delta."""
    arguments: str


Delta = str | CallDelta


class CallParser:
    def __init__(self, names: Collection[str]) -> None:
        self.calls = 0
        self._names = names
        self._buffer = self._opening = ""
        self._state: Callable[[bool], Delta | None] = self._in_text
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def add(self, text: str, last: bool) -> list[Delta]:
        self._buffer += text
        deltas = []
        while (delta := self._state(last)) is not None:  # None: it needs more text
            deltas += [delta] if delta else []
        return deltas

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _in_text(self, last: bool) -> Delta | None:
        """Space before a tag is layout, and so is space after the last call."""
        text, tag, _ = self._buffer.partition(OPEN)
        if tag:
            content = self._take(len(text.rstrip()))
            self._opening, self._state = self._take(len(text) - len(content) + len(OPEN)), self._in_head
            return content
        if last:
            return self._take(len(text.rstrip() if self.calls else text)) or None
        begun = next(length for length in reversed(range(len(OPEN))) if text.endswith(OPEN[:length]))
        return self._take(len(text[: len(text) - begun].rstrip())) or None

    def _in_head(self, last: bool) -> Delta | None:
        if (head := _HEAD.match(self._buffer)) and head[1] in self._names:
            self._take(head.end())
            self._state, self.calls = self._in_arguments, self.calls + 1
            return CallDelta(self.calls - 1, head[1], "")
        body, tag, _ = self._buffer.partition(CLOSE)
        if not tag and not last:
            return None
        written, self._state = self._take(len(body + tag)), self._in_text
        with suppress(ValueError, RecursionError):
            match json.loads(body):  # its keys are in another order, or it has no arguments
                case {"name": str(name), **rest} if name in self._names and rest.keys() <= {"arguments"}:
                    arguments, self.calls = rest.get("arguments", {}), self.calls + 1
                    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                    return CallDelta(self.calls - 1, name, text)
        return self._opening + written

    def _in_arguments(self, _: bool) -> Delta | None:
        for index, character in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            else:
                self._depth = 0 if character == "<" else self._depth + (character in "{[") - (character in "}]")
            if not self._depth:
                self._state = self._in_tail
                return CallDelta(self.calls - 1, None, self._take(index + (character != "<")))
        return CallDelta(self.calls - 1, None, self._take(len(self._buffer))) if self._buffer else None

    def _in_tail(self, _: bool) -> Delta | None:
        if not (end := _END.search(self._buffer)):
            return None
        self._take(end.end())
        self._state = self._in_text
        return ""
