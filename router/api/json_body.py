"""Reads a JSON body of any size without a long pause.

A parser holds the interpreter for as long as it runs, on whichever thread. So what it gets is bounded first: the
body's values are counted as it arrives, and its long strings and long runs of plain items are set aside, to be
parsed one by one. A string that is media never becomes one string.
"""

import secrets
from typing import Any

import msgspec

from common.api.fields import SplitText
from router.errors import RequestError

MAX_VALUES = 1_100_000
"""A prompt of token ids may have a million."""
MAX_FIELDS = 300_000
"""Objects and arrays count too. A bias on the largest vocabularies has 262,144."""
MAX_STRINGS = 400_000
MAX_TEXT_BYTES = 16 << 20
_SLICE_BYTES = 32 << 10
_LONGEST_ESCAPE = len(r"\u0000")
_MEDIA_FIELDS = {"url", "data", "image_url", "video_url", "audio_url", "file_data"}
_PARTS = {("messages", "content"), ("input", "content"), ("input", "output")}

_Path = tuple[str | int, ...]


class JsonBody:
    """Call `feed` for each chunk, and then `parse`. Both raise RequestError."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._unread = bytearray()
        self._outline = bytearray()  # the body, with a name in the place of all that is set aside
        self._long_strings: dict[str, list[bytes]] = {}
        self._runs: dict[str, bytes] = {}  # each as an array or object of its own
        self._open_string: list[bytes] | None = None
        self._values = self._fields = self._strings = self._text_bytes = 0

    @property
    def effort_bytes(self) -> int:
        """For `SharedResources.offload`."""
        return (len(self._outline) + self._text_bytes + len(self._unread)) // 8 + self.size_bytes // 1000

    def feed(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        self._unread += chunk
        while len(self._unread) >= _SLICE_BYTES:
            self._scan(_SLICE_BYTES)

    def parse(self) -> Any:
        if self._outline:
            self._scan(len(self._unread))
        value = _decode(self._outline + self._unread)
        try:
            return self._restored(value, ()) if self._long_strings or self._runs else value
        except RecursionError as error:
            raise RequestError("the message is nested too deeply") from error

    def _scan(self, size_bytes: int) -> None:
        data = bytes(self._unread[:size_bytes])
        masked = data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data
        if size_bytes == _SLICE_BYTES and (escape := masked.find(b"\\", -_LONGEST_ESCAPE)) >= 0:
            data, masked = data[:escape], masked[:escape]  # no slice ends inside an escape
        del self._unread[: len(data)]
        stretches = masked.split(b'"')  # by turns outside a string and inside one
        if self._open_string is not None:
            rest = stretches.pop(0)
            self._open_string.append(data[: len(rest)])
            if not stretches:
                return
            self._close_string(self._open_string)
            data = data[len(rest) + 1 :]
        if len(stretches) % 2 == 0:
            start = len(data) - len(stretches[-1])
            data, self._open_string = data[:start], [data[start:]]
        self._strings += len(stretches) // 2
        stretches[1::2] = [bytes(len(inside)) for inside in stretches[1::2]]
        self._add(data, syntax=b'"'.join(stretches))

    def _close_string(self, parts: list[bytes]) -> None:
        self._open_string = None
        if sum(map(len, parts)) < _SLICE_BYTES:
            self._outline += b"".join([*parts, b'"'])
        else:
            self._long_strings[name := secrets.token_hex(16)] = parts
            self._outline += f'{name}"'.encode()

    def _add(self, data: bytes, syntax: bytes) -> None:
        """`syntax` is the same with its strings blanked out."""
        start, end = syntax.find(b",") + 1, syntax.rfind(b",")
        items = syntax[start:end]
        if start < end and items.strip() and not any(bracket in items for bracket in b"[]{}"):
            name, is_object = secrets.token_hex(16), b":" in items
            self._runs[name] = (b"{%b}" if is_object else b"[%b]") % data[start:end]
            self._text_bytes += end - start
            data = data[:start] + (f'"{name}":0' if is_object else f'"{name}"').encode() + data[end:]
        self._outline += data
        self._count(syntax)

    def _count(self, syntax: bytes) -> None:
        self._values += syntax.count(b",")
        self._fields += syntax.count(b":") + syntax.count(b"{") + syntax.count(b"[")
        if self._values >= MAX_VALUES:
            raise _too_large(f"{MAX_VALUES:,} values")
        if self._fields > MAX_FIELDS:
            raise _too_large(f"{MAX_FIELDS:,} fields, objects and arrays")
        if self._strings > MAX_STRINGS:
            raise _too_large(f"{MAX_STRINGS:,} strings")
        self._check_text()

    def _check_text(self) -> None:
        if len(self._outline) + self._text_bytes > MAX_TEXT_BYTES:
            raise _too_large(f"{MAX_TEXT_BYTES >> 20} MiB besides its media files of {_SLICE_BYTES >> 10} KiB or more")

    def _restored(self, value: Any, path: _Path) -> Any:
        if isinstance(value, dict):
            fields: dict[str, Any] = {}
            for name, each in value.items():
                if name in self._runs:
                    fields |= _decode(self._runs.pop(name))
                else:
                    fields[self._restored(name, ())] = self._restored(each, (*path, name))
            return fields
        if isinstance(value, list):
            items: list[Any] = []
            for index, each in enumerate(value):
                is_run = isinstance(each, str) and each in self._runs
                items += _decode(self._runs.pop(each)) if is_run else [self._restored(each, (*path, index))]
            return items
        if not isinstance(value, str) or value not in self._long_strings:
            return value
        parts = self._long_strings.pop(value)
        is_argument = path[4:5] == ("input",)  # of a call in Anthropic's API
        if path[:3:2] in _PARTS and path[-1] in _MEDIA_FIELDS and not is_argument:
            return _split_text(parts)
        self._text_bytes += sum(map(len, parts))
        self._check_text()
        return _decode(b"".join([b'"', *parts, b'"']))


def _split_text(parts: list[bytes]) -> SplitText:
    """It uses `parts` up, so that no second copy is ever whole."""
    parts[:2] = [b"".join(parts[:2])]  # the first may be too short for a data URL's header
    parts.reverse()
    return SplitText([_decode(b'"%b"' % parts.pop()) for _ in range(len(parts))])


def _decode(text: bytes | bytearray) -> Any:
    try:  # this takes half as long as pydantic's parser
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the message is not valid JSON: {error}") from error


def _too_large(limit: str) -> RequestError:
    return RequestError(f"the body has more than {limit}", status=413, code="body_too_large")
