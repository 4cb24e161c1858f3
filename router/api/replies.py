"""The shapes of the OpenAI routes' replies. mypy holds the code to them, and the OpenAPI page shows them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from router.generation.output import FinishReason


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: Error


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class FunctionReply(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallReply(TypedDict):
    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionReply


class MessageReply(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCallReply]]


class ChoiceHead(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: NotRequired[str | int]
    token_ids: NotRequired[list[int]]


class ChatChoice(ChoiceHead):
    message: MessageReply
    logprobs: ChatLogprobs | None


class ChatChunkChoice(ChoiceHead):
    delta: MessageReply
    logprobs: ChatLogprobs | None


class TextChoice(ChoiceHead):
    text: str
    logprobs: TextLogprobs | None
    prompt_token_ids: NotRequired[list[int]]


class TimelineSpan(TypedDict):
    name: str
    role: str
    node: str
    start_s: float
    duration_s: float
    facts: dict[str, int | str]


class WithTimeline(TypedDict):
    timeline: NotRequired[list[TimelineSpan]]


class Head(WithTimeline):
    id: str
    created: int
    model: str
    system_fingerprint: str


class ChatCompletion(Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage
    prompt_token_ids: NotRequired[list[int]]


class ChatCompletionChunk(Head):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[CompletionUsage]
    prompt_token_ids: NotRequired[list[int]]


class TextCompletion(Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: NotRequired[CompletionUsage]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    parent: NotRequired[str]
    """The base of a LoRA adapter."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Probe(TypedDict):
    status: str


class Version(TypedDict):
    version: str
