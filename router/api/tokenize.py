"""`POST /tokenize` and `/detokenize`, as vLLM has them."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.types import Send
from typing_extensions import TypedDict

from common.api.fields import MAX_MESSAGES
from router.api.endpoint import Endpoint
from router.api.messages import Message
from router.api.shared_fields import ModelFields, TemplateVariables, TokenId, chat_rendering
from router.api.tool_fields import MAX_TOOLS, FunctionTool
from router.api.whole_reply import encode_reply, send_reply
from router.errors import refusal
from router.request import ChatRequest


class TokenizeBody(ModelFields):
    neutral: ClassVar = {"media_io_kwargs": {}}

    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """In place of `prompt`. They give the tokens that a chat completion would have."""
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None

    def to_request(self, request: Request) -> ChatRequest:
        if (self.prompt is None) == (self.messages is None):
            raise refusal("prompt", "give either it or messages")
        rendering = chat_rendering(self.chat_template_kwargs, self.continue_final_message, self.add_generation_prompt)
        return ChatRequest(
            qos=self.qos(request),
            model=self.model,
            messages=[message.internal(index) for index, message in enumerate(self.messages or ())],
            max_tokens=None,
            sampling={},
            processor_kwargs=self.mm_processor_kwargs or {},
            texts=[] if self.prompt is None else [self.prompt],
            rendering=replace(rendering, add_special_tokens=self.add_special_tokens),
            tools=[tool.function.internal() for tool in self.tools],
        )


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Tokenize(Endpoint[TokenizeBody]):
    """Give the tokens of a text, or of a conversation's prompt."""

    body_type = TokenizeBody
    replies: ClassVar = {"application/json": Tokenized}

    async def answer(self, body: TokenizeBody, request: Request, send: Send) -> None:
        chat = await self.offload(request, partial(body.to_request, request))
        model, prompt, context_tokens = await self.service.tokenize(chat)
        tokens = prompt.token_ids

        def encode() -> list[bytes | bytearray]:
            names = [model.tokenizer.id_to_token(token) for token in tokens] if body.return_token_strs else None
            return encode_reply(
                Tokenized(count=len(tokens), max_model_len=context_tokens, tokens=tokens, token_strs=names)
            )

        await send_reply(await self.service.resources.offload(chat.qos.tenant, len(tokens), encode), send)


class DetokenizeBody(ModelFields):
    tokens: list[TokenId] = Field(fail_fast=True)


class Detokenized(TypedDict):
    prompt: str


class Detokenize(Endpoint[DetokenizeBody]):
    """Give the text of tokens, with the control tokens among them."""

    body_type = DetokenizeBody
    replies: ClassVar = {"application/json": Detokenized}

    async def answer(self, body: DetokenizeBody, request: Request, send: Send) -> None:
        text = await self.service.detokenize(body.model, body.tokens, body.qos(request))
        await send_reply(encode_reply(Detokenized(prompt=text)), send)
