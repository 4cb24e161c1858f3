"""How a request's tokens are chosen, and when they end."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta

_GREEDY_BELOW = 1e-5
_DENSE_FROM = 2048
MAX_LOGPROBS = 20
_Token = Annotated[int, Meta(ge=0)]


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own, before temperature, penalties and constraints."""

    chosen: float
    best: list[tuple[int, float]]


class LogitBias(msgspec.Struct, frozen=True, array_like=True):
    """Packed, because it may name the whole vocabulary, and goes to the nodes with every choice."""

    tokens: bytes
    """uint32. If there are none, `values` has one for each token from the first on."""
    values: bytes
    """float32."""

    def __post_init__(self) -> None:
        if not self.values or len(self.values) % 4 or len(self.tokens) not in (0, len(self.values)):
            raise ValueError("a bias needs one value for each token")

    @classmethod
    def of(cls, bias: Mapping[int, float]) -> Self:
        tokens, values = np.fromiter(bias, np.uint32), np.fromiter(bias.values(), np.float32)
        if len(bias) < _DENSE_FROM:
            return cls(tokens.tobytes(), values.tobytes())
        dense = np.zeros(int(tokens.max()) + 1, np.float32)
        dense[tokens] = values
        return cls(b"", dense.tobytes())

    @property
    def largest_token(self) -> int:
        return int(np.frombuffer(self.tokens, np.uint32).max()) if self.tokens else len(self.values) // 4 - 1


class TimestampRules(msgspec.Struct, frozen=True, array_like=True):
    """Whisper's: the output is runs of text, each between two timestamps, which never go back."""

    end_of_text: _Token
    """Text tokens lie below it."""
    zero: Annotated[int, Meta(ge=1)]
    """The token for 0 s. All above it are later times."""
    latest_start: _Token
    """The output begins with a timestamp up to this one."""


class SamplingParams(msgspec.Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    """0 keeps every token."""
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    is_repeatable: bool = False
    """Whether the client chose the seed. If not, an engine may draw its own randomness."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    logit_bias: LogitBias | None = None
    stop_token_ids: frozenset[int] = frozenset()
    allowed_tokens: tuple[_Token, ...] = ()
    """If there are any, no other token is chosen."""
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    banned_early_tokens: tuple[_Token, ...] = ()
    """Until the output has `min_tokens`."""
    bad_words: tuple[Annotated[tuple[_Token, ...], Meta(min_length=1)], ...] = ()
    """Runs of tokens that the output never completes."""
    timestamps: TimestampRules | None = None
    grammar: str | None = None
    """In llguidance's notation. The output follows it, and only then may the model's own stop tokens come."""
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    """How many of the likeliest tokens to report with each chosen one."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def largest_token(self) -> int:
        """Of those that the sampler looks up in the logits."""
        biased = self.logit_bias.largest_token if self.logit_bias else 0
        banned = [*self.banned_early_tokens, *(word[-1] for word in self.bad_words)]
        return max([biased, *self.allowed_tokens, *banned, self.timestamps.zero if self.timestamps else 0])

    def finish_reason(self, token: int, output_tokens: int) -> Literal["stop", "length"] | None:
        """Why the output ends with `token`, its nth. The router and the decode node both go by this."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if output_tokens >= self.max_tokens else None
