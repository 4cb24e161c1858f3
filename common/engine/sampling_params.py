"""How a request's tokens are chosen, and when they end."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class SamplingParams(msgspec.Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    """0 keeps every token."""
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    logit_bias: dict[Annotated[int, Meta(ge=0)], float] = {}
    stop_token_ids: frozenset[int] = frozenset()

    def finish_reason(self, token: int, output_tokens: int) -> Literal["stop", "length"] | None:
        """Why the output ends with `token`, its nth. The router and the decode node both go by this."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if output_tokens >= self.max_tokens else None
