"""Turns a request's text, messages and media into prompts."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from common.config.checkpoint import Checkpoint
from common.models.family import Processor
from common.models.placement import mrope_positions, place_pieces
from router.errors import refusal, too_long
from router.media.intake import MediaIntake
from router.media.preprocessor import Item
from router.prompt.template import ChatTemplate, RenderedChat
from router.request import ChatMessage, ChatRequest, MediaRef, Prompt
from router.resources import SharedResources
from router.settings import ServingSettings

PART_EFFORT = 20  # as so many characters


class PromptBuilder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        processor: Processor | None,
        template: ChatTemplate,
        settings: ServingSettings,
        resources: SharedResources,
    ) -> None:
        self._id = checkpoint.id
        self._vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self._tokenizer, self._template, self._resources = tokenizer.backend_tokenizer, template, resources
        self._media = MediaIntake(self._id, processor, resources, settings) if processor else None
        self._modalities = list(processor.markers) if processor else []
        self._lacking = processor.lacking if processor else {}
        self._placeholders = set(tokenizer.convert_tokens_to_ids(list(processor.placeholders)) if processor else ())

    async def build(self, request: ChatRequest, max_tokens: int) -> list[Prompt]:
        """Raises RequestError for one that is far longer than `max_tokens`."""
        prompts = [await self._plain_prompt(text, request, max_tokens) for text in request.texts]
        return prompts or [await self._chat_prompt(request, max_tokens)]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens in the text take effect."""
        return list[int](self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    async def _plain_prompt(self, text: str | list[int], request: ChatRequest, max_tokens: int) -> Prompt:
        def encode(text: str) -> list[int]:
            self._template.tokenizer.check_tokens(text, max_tokens)
            return self.encode(text, request.rendering.add_special_tokens is not False)

        if isinstance(text, str):
            self._template.tokenizer.check_length(len(text), max_tokens)
            text = await self._resources.offload(request.qos.tenant, len(text), partial(encode, text))
        elif len(text) > max_tokens:
            raise too_long(max_tokens, f"it has {len(text)} tokens")
        elif max(text) >= self._vocabulary:
            raise refusal("prompt", f"the model has only token ids below {self._vocabulary}")
        return Prompt(self._id, text, [], salt=request.qos.salt)

    async def _chat_prompt(self, request: ChatRequest, max_tokens: int) -> Prompt:
        self._template.check(request.rendering)
        parts = [part for message in request.messages for part in message.parts]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        characters += sum(len(call.name + call.arguments) for each in request.messages for call in each.tool_calls)
        characters += sum(len(msgspec.json.encode(tool)) for tool in request.tools)
        self._template.tokenizer.check_length(characters, max_tokens, len(request.messages))
        refs = [part for part in parts if isinstance(part, MediaRef)]
        for ref in refs:
            if reason := self._lacking.get(ref.modality):
                raise refusal(ref.where, f"this server cannot give {ref.kind} to {self._id.name}: {reason}")
            if ref.modality not in self._modalities:
                taken = ", ".join(["text", *(modality.name.lower() for modality in self._modalities)])
                raise refusal(ref.where, f"{self._id.name} takes only {taken}")
        kwargs, qos = request.processor_kwargs, request.qos
        pages = await self._media.load(refs, kwargs, max_tokens, qos) if self._media and (refs or kwargs) else []
        items = [item for each in pages for item in each]

        def render() -> RenderedChat:
            messages = _with_pages(request.messages, pages) if len(items) > len(refs) else request.messages
            return self._template.render(messages, items, request.tools, request.rendering, max_tokens)

        effort = characters + PART_EFFORT * len(parts) + len(msgspec.json.encode(request.rendering.variables))
        effort += sum(len(message.reasoning) + len(message.name or "") for message in request.messages)
        compact, in_order = await self._resources.offload(qos.tenant, effort, render)
        if not items:
            return Prompt(self._id, compact, [], salt=qos.salt)
        pieces = (piece for item in in_order for piece in item.pieces)
        token_ids, placed = place_pieces(compact, self._placeholders, pieces)
        return Prompt(self._id, token_ids, placed, mrope_positions(len(token_ids), placed), qos.salt)


def _with_pages(messages: list[ChatMessage], pages: list[list[Item]]) -> list[ChatMessage]:
    """A file stands in its message once for each of its pages. `pages` has a list for each file."""
    counts = map(len, pages)

    def repeated(part: str | MediaRef) -> list[str | MediaRef]:
        return [part] * (1 if isinstance(part, str) else next(counts))

    return [replace(message, parts=[each for part in message.parts for each in repeated(part)]) for message in messages]
