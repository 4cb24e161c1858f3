"""What the bodies of all APIs for chat and text have in common, with vLLM's meaning where it has the field."""

from itertools import islice
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, StrictInt, ValidatorFunctionWrapHandler, field_validator
from starlette.requests import Request

from common.api.fields import Penalty, Stops, Temperature, TopP
from common.scheduling.sampling_params import LogitBias
from router.api.qos import AnyCasePriority, Urgency, http_qos
from router.errors import refusal
from router.request import ChatRequest, Qos, Rendering

_MAX_VOCABULARY = 2**21
_MAX_STOP_TOKENS, _MAX_ALLOWED_TOKENS, _MAX_BAD_WORDS, _MAX_VARIABLES = 1024, 32_768, 1024, 256
_BIAS_SLICE = 10_000
_TIERS = {"flex": "background", "priority": "interactive", "fast": "interactive"}
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed", "min_tokens"}
_PENALTIES = {"presence_penalty", "frequency_penalty", "repetition_penalty"}

TokenId = Annotated[int, Field(ge=0, lt=_MAX_VOCABULARY)]
TemplateVariables = Annotated[dict[str, Any], Field(max_length=_MAX_VARIABLES)]
TopK = Annotated[int, Field(ge=-1, lt=2**31), AfterValidator(lambda value: max(0, value))]
MinP = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Effort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$", examples=["none", "low", "medium", "high"])]


class ModelFields(Urgency):
    model: str | None = None
    """A server with one model needs none."""
    priority: AnyCasePriority | StrictInt | None = None  # type: ignore[assignment]
    """As on vLLM, a lower number goes first: below 0 is interactive, and above 0 background."""
    service_tier: str | None = None
    """`flex` is the background priority, and `priority` the interactive one."""
    request_id: Annotated[str, Field(max_length=1024)] | None = None

    def qos(self, request: Request) -> Qos:
        priority = self.priority
        if isinstance(priority, int):
            priority = "interactive" if priority < 0 else "background" if priority > 0 else None
        return http_qos(request, priority or _TIERS.get(self.service_tier or ""), self.deadline_s, self.cache_salt)


class SamplingFields(ModelFields):
    ignored: ClassVar = frozenset({"length_penalty", "session_id", "spaces_between_special_tokens", "stream_interval"})
    neutral: ClassVar[dict[str, object]] = {
        "use_beam_search": False,
        "watermarking": False,
        "return_token_offsets": False,
        "routed_experts_prompt_start": 0,
        "logprob_token_ids": [],
        "media_io_kwargs": {},
        "kv_transfer_params": {},
        "ec_transfer_params": {},
        "vllm_xargs": {},
        "mm_payload": "tensors",
    }

    stream: bool | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, max_length=_MAX_ALLOWED_TOKENS)
    bad_words: list[Annotated[str, Field(max_length=256)]] | None = Field(None, max_length=_MAX_BAD_WORDS)
    min_tokens: int | None = Field(None, ge=0)
    stop: Stops | None = None
    stop_token_ids: list[TokenId] | None = Field(None, max_length=_MAX_STOP_TOKENS)
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops | None)
    @classmethod
    def _bare_stop(cls, value: object) -> object:
        return ([value] if value else []) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="wrap")
    @classmethod
    def _in_slices(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Other threads can run between two."""
        if not isinstance(value, dict):
            return validate(value)
        bias, entries = dict[int, float](), iter(value.items())
        while part := dict(islice(entries, _BIAS_SLICE)):
            bias |= validate(part)
        return bias

    def to_request(self, request: Request) -> ChatRequest:
        """With no prompt yet."""
        sampling = self.model_dump(include=_SAMPLING_FIELDS | _PENALTIES, exclude_none=True)
        if self.logit_bias:
            sampling["logit_bias"] = LogitBias.of(self.logit_bias)
        if self.allowed_token_ids:
            sampling["allowed_tokens"] = tuple(self.allowed_token_ids)
        return ChatRequest(
            qos=self.qos(request),
            model=self.model,
            messages=[],
            max_tokens=None,
            sampling=sampling,
            stop=self.stop or [],
            stop_token_ids=frozenset(self.stop_token_ids or ()),
            keeps_stop=bool(self.include_stop_str_in_output),
            keeps_control_tokens=self.skip_special_tokens is False,
            ignore_eos=bool(self.ignore_eos),
            bad_words=self.bad_words or (),
        )


def chat_rendering(
    kwargs: dict[str, Any] | None, continues: bool | None, add_generation_prompt: bool | None = None, **variables: Any
) -> Rendering:
    """`variables` come from other fields, and `kwargs`, the client's `chat_template_kwargs`, go before them."""
    if continues and add_generation_prompt:
        raise refusal("continue_final_message", "it cannot be combined with add_generation_prompt")
    variables = {name: value for name, value in variables.items() if value is not None}
    if "reasoning_effort" in variables:
        variables.setdefault("enable_thinking", variables["reasoning_effort"] != "none")
    return Rendering(not continues and add_generation_prompt is not False, bool(continues), variables | (kwargs or {}))
