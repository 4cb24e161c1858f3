"""Holds an output to a grammar. The state follows from the output alone, so any node can take it up."""

from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    def __init__(self, grammars: "Grammars", grammar: str, stop_tokens: frozenset[int]) -> None:
        self._source = grammars, grammar, stop_tokens
        self._consumed = 0

    def allowed(self, output: list[int]) -> bytes:
        """A byte for each token, 0 unless it may come next. After an error, only a stop token may."""
        return bytes(self._after(output).compute_logit_bias())

    def rejection_reason(self, output: list[int]) -> str | None:
        """Why this is not a whole output of the grammar."""
        matcher = self._after(output)
        return None if matcher.is_accepting() else matcher.get_error() or "it ended too soon"

    @cached_property
    def _matcher(self) -> Any:
        grammars, grammar, stop_tokens = self._source
        return LLMatcher(grammars.tokenizer(stop_tokens), grammar, log_level=0, limits=_LIMITS)

    def _after(self, output: list[int]) -> Any:
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        return self._matcher


class Grammars:
    """Of one model. Indexing its vocabulary takes up to a second, which only those who use a grammar spend."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._folder = folder
        self._vocabulary = vocabulary
        self._tokenizers: dict[frozenset[int], LLTokenizer] = {}

    def constraint(self, grammar: str | None, stop_tokens: frozenset[int]) -> Constraint | None:
        """It is compiled at its first use, on that thread."""
        return None if grammar is None else Constraint(self, grammar, stop_tokens)

    def rejection_reason(self, grammar: str, stop_tokens: frozenset[int]) -> str | None:
        """Why no output could be held to this grammar."""
        if not (self._folder / "tokenizer.json").exists() or not stop_tokens:
            return "the model needs a tokenizer.json and a stop token"
        matcher = LLMatcher(self.tokenizer(stop_tokens), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        return matcher.get_error() or None

    def tokenizer(self, stop_tokens: frozenset[int]) -> LLTokenizer:
        if stop_tokens not in self._tokenizers:
            text = (self._folder / "tokenizer.json").read_text(encoding="utf-8")
            self._tokenizers[stop_tokens] = LLTokenizer(text, n_vocab=self._vocabulary, eos_token=sorted(stop_tokens))
        return self._tokenizers[stop_tokens]
