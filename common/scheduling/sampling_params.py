"""How a request's tokens are chosen, and when they end."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

_GREEDY_BELOW = 1e-5
MAX_LOGPROBS = 20
_Token = Annotated[int, Meta(ge=0)]


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own, before temperature, penalties and constraints."""

    chosen: float
    best: list[tuple[int, float]]


class SamplingParams(msgspec.Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    """0 keeps every token."""
    seed: int = 0
    is_repeatable: bool = False
    """Whether the client chose the seed. If not, an engine may draw its own randomness."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    logit_bias: dict[_Token, float] = {}
    stop_token_ids: frozenset[int] = frozenset()
    allowed_tokens: tuple[_Token, ...] = ()
    """If there are any, no other token is chosen."""
    banned_first_tokens: tuple[_Token, ...] = ()
    grammar: str | None = None
    """In llguidance's notation. The output follows it, and only then may a stop token come."""
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    """How many of the likeliest tokens to report with each chosen one."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def named_tokens(self) -> list[int]:
        """Those that the sampler looks up in the logits."""
        return [*self.logit_bias, *self.allowed_tokens, *self.banned_first_tokens]

    def finish_reason(self, token: int, output_tokens: int) -> Literal["stop", "length"] | None:
        """Why the output ends with `token`, its nth. The router and the decode node both go by this."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if output_tokens >= self.max_tokens else None
