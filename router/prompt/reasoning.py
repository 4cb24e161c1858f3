"""What a thinking model writes before its answer."""

from collections.abc import Callable
from dataclasses import dataclass

from router.prompt.tags import before_tag


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    label: str = ""
    """Plain text that follows `open`."""

    @property
    def opening(self) -> str:
        return self.open + self.label


REASONING_FORMATS = {
    "qwen3": ReasoningFormat("<think>", "</think>"),  # also DeepSeek's, GLM's and others'
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", "thought"),
}


@dataclass(frozen=True)
class Reasoning:
    """An answer may begin with reasoning in this format."""

    form: ReasoningFormat
    has_begun: bool
    """Whether the prompt has opened it already."""


class ReasoningParser:
    """Line breaks around the tags are layout."""

    def __init__(self, reasoning: Reasoning, call_tag: str) -> None:
        """A `call_tag` ends the reasoning too, because models that turn to a tool may forget to close it."""
        self.tokens = 0
        """How many of the texts added so far were reasoning or its tags."""
        self._form, self._call_tag = reasoning.form, call_tag
        self._buffer, self._has_text = "", False
        self._state: Callable[[bool], tuple[str, str]] = self._inside if reasoning.has_begun else self._at_start

    def add(self, text: str, last: bool) -> tuple[str, str]:
        """New reasoning, and new text of the answer."""
        self._buffer += text
        return self._state(last)

    def _at_start(self, last: bool) -> tuple[str, str]:
        text, opening = self._buffer.lstrip(), self._form.opening
        if text.startswith(opening):
            self._buffer, self._state = text.removeprefix(opening), self._inside
            return self._inside(last)
        if opening.startswith(text) and not last:
            return "", ""
        self._state = self._in_answer
        return self._in_answer(last)

    def _inside(self, last: bool) -> tuple[str, str]:
        self.tokens += 1
        text = self._buffer if self._has_text else self._buffer.lstrip("\n")
        ends = [tag for tag in (self._form.close, self._call_tag) if tag]
        if found := [text.index(tag) for tag in ends if tag in text]:
            self._buffer, self._state = text[min(found) :].removeprefix(self._form.close), self._after
            return text[: min(found)].rstrip("\n"), self._after(last)[1]
        certain = (text if last else min((before_tag(text, tag) for tag in ends), key=len)).rstrip("\n")
        self._buffer, self._has_text = text[len(certain) :], self._has_text or bool(certain)
        return certain, ""

    def _after(self, last: bool) -> tuple[str, str]:
        self._buffer = self._buffer.lstrip("\n")
        if self._buffer:
            self._state = self._in_answer
        return self._in_answer(last)

    def _in_answer(self, _: bool) -> tuple[str, str]:
        text, self._buffer = self._buffer, ""
        return "", text
