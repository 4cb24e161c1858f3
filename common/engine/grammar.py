"""Holds an output to a grammar. The state follows from the output alone, so any node can take it up."""

import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from common.scheduling.sampling_params import SamplingParams

MAX_PROPERTIES = 2000
"""Optional ones of one object in a schema. Each that may come next takes two of the parser's items."""
_LIMITS = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES, step_max_items=125 * MAX_PROPERTIES, verbose_errors=False)
_COMPILED_KEPT = 64
_QUICK_CHARACTERS = 16_000


class GrammarKey(NamedTuple):
    grammar: str
    salt: bytes

    @classmethod
    def of(cls, params: SamplingParams, salt: bytes) -> "GrammarKey | None":
        return None if params.grammar is None else cls(params.grammar, salt)


class Constraint:
    """Its first use compiles the grammar, unless that is cached. Make that `allowed` on a thread that may take long."""

    def __init__(self, grammars: "Grammars", key: GrammarKey) -> None:
        self._grammars, self._key = grammars, key
        self._consumed = 0
        self._state: Any = None
        self._mask = -1, b""
        self.cost_s = 0.0
        """Of its last mask."""

    @property
    def is_quick(self) -> bool:
        return self._grammars.is_quick(self._key)

    def allowed(self, output: list[int]) -> bytes:
        """A byte for each token, 0 unless it may come next. After an error, only a stop token may."""
        if self._mask[0] != len(output):
            started_s = time.perf_counter()
            self._mask = len(output), bytes(self._after(output).compute_logit_bias())
            self.cost_s = time.perf_counter() - started_s
        return self._mask[1]

    def rejection_reason(self, output: list[int]) -> str | None:
        """Why this is not a whole output of the grammar."""
        matcher = self._after(output)
        return (
            None
            if matcher.is_accepting()
            else matcher.get_error() or "it is too complex to enforce; simplify its patterns"
        )

    def _after(self, output: list[int]) -> Any:
        self._state = self._state or self._grammars.compiled(self._key).deep_copy()
        self._state.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        return self._state


class Grammars:
    """Of one model. Compiling lets other threads run, but indexing the vocabulary does not, so that is done at once."""

    def __init__(self, folder: Path, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        self._kept: OrderedDict[GrammarKey, Any] = OrderedDict()
        self._lock = threading.Lock()
        path = folder / "tokenizer.json"
        self.has_index = path.exists() and bool(stop_tokens)
        if self.has_index:
            text = path.read_text(encoding="utf-8")
            self.tokenizer = LLTokenizer(text, n_vocab=vocabulary, eos_token=sorted(stop_tokens))

    def constraint(self, key: GrammarKey | None) -> Constraint | None:
        return None if key is None else Constraint(self, key)

    def rejection_reason(self, key: GrammarKey) -> str | None:
        """Why no output could be held to this grammar."""
        return self.compiled(key).get_error() or None

    def is_quick(self, key: GrammarKey) -> bool:
        """To compile. The others get a thread of their own, so that these never wait for them."""
        return len(key.grammar) <= _QUICK_CHARACTERS or key in self._kept

    def compiled(self, key: GrammarKey) -> Any:
        if (matcher := self._kept.get(key)) is None:
            matcher = LLMatcher(self.tokenizer, key.grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()
        with self._lock:
            self._kept[key] = matcher
            self._kept.move_to_end(key)
            if len(self._kept) > _COMPILED_KEPT:
                self._kept.popitem(last=False)
        return matcher
