"""What a model's generation_config.json says of how its tokens are chosen."""

import logging
from typing import Any

import msgspec

from common.errors import StartupError
from common.scheduling.sampling_params import SamplingParams

log = logging.getLogger(__name__)

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_IGNORED = ("no_repeat_ngram_size", "begin_suppress_tokens", "sequence_bias", "min_new_tokens", "forced_eos_token_id")


def sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Fields of `SamplingParams`. A request's own bad words add to these."""
    defaults = {name: generation[name] for name in _DEFAULTED if generation.get(name) not in (None, -1)}
    banned = [[token] for token in generation.get("suppress_tokens") or ()] + (generation.get("bad_words_ids") or [])
    try:
        params = msgspec.convert({"max_tokens": 1, "bad_words": banned, **defaults}, SamplingParams)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's generation_config.json: {error}") from error
    if ignored := [name for name in _IGNORED if generation.get(name)]:
        log.warning("the model's generation_config.json sets %s, which only transformers applies", ", ".join(ignored))
    return defaults | {"bad_words": params.bad_words}
