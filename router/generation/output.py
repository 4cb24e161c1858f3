"""From one choice's tokens to what its client gets: text, or reasoning, content and tool calls."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
from tokenizers import Tokenizer

from common.scheduling.sampling_params import Logprobs, SamplingParams
from router.generation.detokenizer import Detokenizer, StopFilter
from router.prompt.reasoning import Reasoning, ReasoningParser
from router.prompt.tools.formats import ToolFormat
from router.prompt.tools.parser import CallDelta, CallParser
from router.request import ChatRequest

FinishReason = Literal["stop", "length", "tool_calls"]
_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


Delta = str | ReasoningDelta | CallDelta


class Step(msgspec.Struct, frozen=True, gc=False):
    """One token of one choice."""

    index: int
    token: int
    text: str
    """As the model wrote it."""
    parsed: list[Delta] | None
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The client's stop string or token that ended the choice."""
    has_more: bool
    """Whether the choice's next step is ready, so that both may go in one write."""

    @property
    def deltas(self) -> list[Delta]:
        if self.parsed is None:
            return [self.text] if self.text else []
        return self.parsed


@dataclass(frozen=True)
class Reading:
    """How the answers to one request are read."""

    tokenizer: Tokenizer
    hidden_tokens: frozenset[int]
    reasoning: Reasoning | None = None
    tool_format: ToolFormat | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.reasoning or self.tool_format)


class Output:
    def __init__(
        self, index: int, request: ChatRequest, sampling: SamplingParams, reading: Reading, prompt: list[int]
    ) -> None:
        self.reading = reading
        self._index, self._request, self._sampling, self._tokens = index, request, sampling, 0
        continued = prompt[-_CONTEXT_TOKENS:] if request.texts or request.rendering.continue_final_message else []
        decode = partial(reading.tokenizer.decode, skip_special_tokens=False)
        self._detokenizer = Detokenizer(decode, [token for token in continued if token not in reading.hidden_tokens])
        form = reading.tool_format
        call_tag = form.open if form and form.is_tagged else ""
        self._stops = StopFilter(() if request.must_call else request.stop, call_tag, request.keeps_stop)
        self._calls = form and CallParser(form, {tool.name: tool for tool in request.callable_tools})
        self._reasoning = reading.reasoning and ReasoningParser(reading.reasoning, "" if sampling.grammar else call_tag)

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    def step(self, token: int, logprobs: Logprobs | None, has_more: bool) -> Step:
        self._tokens += 1
        reason: FinishReason | None = self._sampling.finish_reason(token, self._tokens)
        is_hidden = token in self.reading.hidden_tokens or (reason == "stop" and not self._request.keeps_stop)
        text = "" if is_hidden else self._detokenizer.add(token)
        stop_reason: str | int | None = None
        if reason:
            text += self._detokenizer.flush()
            stop_reason = token if token in self._request.stop_token_ids else None
        if self._request.stop:
            text = self._stops.add(text, last=bool(reason), may_stop=self._tokens > self._sampling.min_tokens)
            if self._stops.matched:
                reason, stop_reason = "stop", self._stops.matched
        parsed = self._parse(text, last=bool(reason)) if self._reasoning or self._calls else None
        if reason == "stop" and self._calls and self._calls.calls:
            reason = "tool_calls"
        return Step(self._index, token, text, parsed, logprobs, reason, stop_reason, has_more)

    def _parse(self, text: str, last: bool) -> list[Delta]:
        deltas: list[Delta] = []
        if self._reasoning:
            thought, text = self._reasoning.add(text, last)
            deltas += [ReasoningDelta(thought)] if thought else []
        for delta in self._calls.add(text, last) if self._calls else filter(None, [text]):
            # Where a call is demanded, content is only the tags of one that was cut short.
            if not (self._request.must_call and isinstance(delta, str)):
                deltas.append(delta)
        return deltas
