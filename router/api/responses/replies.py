"""The shapes of a response, and of its events."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

Status = Literal["in_progress", "completed", "incomplete"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Any]]
    logprobs: NotRequired[list[Any]]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    status: Status
    role: Literal["assistant"]
    content: list[OutputPart]


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: Status
    summary: list[Any]
    content: list[OutputPart]


class OutputCall(TypedDict):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputCall


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    system_fingerprint: str
    status: Status
    error: None
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: Literal[False]


class ResponseEvent(TypedDict):
    """Its other fields depend on its type, as in OpenAI's API."""

    type: str
    sequence_number: int
