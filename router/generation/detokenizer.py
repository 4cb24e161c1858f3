"""Turns tokens into text that can be sent at once: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_MAX_WINDOW, _KEPT_TOKENS = 64, 8


class Detokenizer:
    """Decodes new tokens behind the ones before them, since a token's text can depend on those."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        """`context` is the end of a text that the tokens continue."""
        self._decode = decode
        self._tokens = list(context)
        self._told_tokens = len(context)
        self._told_text = decode(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        if text.endswith(_INCOMPLETE) or len(text) <= len(self._told_text):
            return self._shrink_window(text) if len(self._tokens) > _MAX_WINDOW else ""
        new_text = text[len(self._told_text) :]
        del self._tokens[: self._told_tokens]
        self._told_tokens, self._told_text = len(self._tokens), self._decode(self._tokens)
        return new_text

    def flush(self) -> str:
        """What was held back in the hope that the next token would complete a character."""
        return self._decode(self._tokens)[len(self._told_text) :]

    def _shrink_window(self, text: str) -> str:
        """Tokens that never complete a character would make each decode longer than the last."""
        new_text = text.removesuffix(_INCOMPLETE)[len(self._told_text) :]
        del self._tokens[:-_KEPT_TOKENS]
        self._told_tokens, self._told_text = 0, self._decode(self._tokens).removesuffix(_INCOMPLETE)
        return new_text


class StopFilter:
    def __init__(self, stops: Sequence[str], until: str = "", keeps_stop: bool = False) -> None:
        """Nothing stops the text once `until` has come."""
        self._stops = stops
        self._until = until
        self._keeps_stop = keeps_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, last: bool, may_stop: bool = True) -> str:
        """The text that is safe to send. What may be the beginning of a stop string is held back."""
        text = self._held + text
        found = [(index, len(stop)) for stop in self._stops if may_stop and (index := text.find(stop)) >= 0]
        start, length = min(found, default=(len(text), 0))
        if self._until and 0 <= text.find(self._until) <= start:
            self._stops = ()
        elif found:
            self.matched = text[start : start + length]
            return text[: start + length if self._keeps_stop else start]
        safe = len(text)
        if self._stops and not last:
            beginnings = [mark[:-1] for mark in (*self._stops, self._until)]
            safe = next(i for i in range(len(text) + 1) if any(each.startswith(text[i:]) for each in beginnings))
        self._held = text[safe:]
        return text[:safe]
