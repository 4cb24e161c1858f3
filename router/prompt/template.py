"""Renders a chat with the model's template, and finds out from that how the model writes calls and reasoning."""

import inspect
import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3
from jinja2 import TemplateError
from jinja2.defaults import DEFAULT_NAMESPACE
from transformers.utils.chat_template_utils import render_jinja_template

from common.models.family import Processor
from common.models.markers import begins_with_bos
from common.wire import Modality
from router.errors import RequestError, refusal
from router.media.preprocessor import Item
from router.prompt.reasoning import REASONING_FORMATS
from router.prompt.safe_tokenizer import SafeTokenizer, any_of, map_strings
from router.prompt.tools.formats import HERMES, TOOL_FORMATS
from router.prompt.tools.prompt import as_plain_messages
from router.prompt.turns import Turns, sample, without_call_text
from router.request import ChatMessage, Rendering, Tool, ToolCall

_SAMPLE_TOOLS = [Tool("offered", "?", {"type": "object", "properties": {}}, False)]
_TEMPLATE_NAMES = {"messages", "raise_exception", "strftime_now", "self", *DEFAULT_NAMESPACE}
_SAMPLE_TURNS = {"system": "s u", "user": "u", "assistant": "u a u", "tool": "u a1 t1"}
_PLAIN = Rendering()
_ID_CHARACTERS = 9  # Mistral's templates refuse any other length


class RenderedChat(NamedTuple):
    token_ids: list[int]
    """With each marker replaced by its item's text."""
    items: list[Item]
    """In the order that the prompt has them."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        processor: Processor | None = None,
        tools: str = "auto",
        reasoning: str = "auto",
        source: str | None = None,
    ) -> None:
        """`tools` and `reasoning` name a format, in place of the template's. `source` replaces the model's template."""
        self._renderer, self._processor = tokenizer, processor
        self._template = source or (processor and processor.reference.chat_template)  # if None, the tokenizer has it
        self._video_template = source or (processor and processor.video_template) or self._template
        self._source = str(self._template or tokenizer.chat_template or "")
        self._markers = dict(processor.markers) if processor else {}
        self._adds_special_tokens = bool(processor and processor.markers and processor.adds_special_tokens)
        self._marker = any_of(self._markers.values())
        placeholders = processor.placeholders if processor else ()
        self.tokenizer = SafeTokenizer(tokenizer.backend_tokenizer, placeholders, self._markers.values())
        signatures = map(inspect.signature, (tokenizer.apply_chat_template, render_jinja_template))
        options = {name for signature in signatures for name in signature.parameters} - {"documents"}
        self._reserved_names = {*options, *_TEMPLATE_NAMES, *tokenizer.special_tokens_map}

        self._roles_with_parts: set[str] = set()
        self._roles_with_one_part: set[str] = set()
        if processor or "said0x" not in self._sampled(sample("u"), ()):
            self._roles_with_parts = set(_SAMPLE_TURNS)
            self._roles_with_parts = {role for role in _SAMPLE_TURNS if self._prints_parts(role, 2)}
            for role in [role for role in _SAMPLE_TURNS if role not in self._roles_with_parts]:
                if not self._prints_parts(role, 1):  # as a string. LLaVA-NeXT reads only a list's first part.
                    self._roles_with_one_part.add(role)
                    if not self._prints_parts(role, 1):
                        self._roles_with_one_part.remove(role)
        called = self._sampled(without_call_text(sample("u a1 t1")), _SAMPLE_TOOLS)
        own_format = next((form for form in TOOL_FORMATS.values() if re.search(form.sign, called)), None)
        self.tool_format = TOOL_FORMATS.get(tools) or own_format or HERMES
        self._has_calls = "offered" in called and "said2x" in called and bool(own_format or tools in TOOL_FORMATS)
        own_reasoning = next((form for form in REASONING_FORMATS.values() if form.close in self._source), None)
        self.reasoning_format = own_reasoning if reasoning == "auto" else REASONING_FORMATS.get(reasoning)
        self._turns = Turns(self._prints, self._has_calls)

    def check(self, rendering: Rendering) -> None:
        if reserved := sorted(self._reserved_names & rendering.variables.keys()):
            raise refusal("chat_template_kwargs", f"{reserved[0]} cannot be set here")
        if rendering.variables.get("documents") and "documents" not in self._source:
            raise refusal("documents", "the model's chat template has no place for them")

    def render(
        self,
        messages: list[ChatMessage],
        items: list[Item],
        tools: Sequence[Tool] = (),
        rendering: Rendering = _PLAIN,
        max_tokens: float = math.inf,
    ) -> RenderedChat:
        if not self._has_calls:
            messages, tools = as_plain_messages(messages, tools, self.tool_format), ()
        has_video = any(item.modality is Modality.VIDEO for item in items)
        text = self._render(self._turns.fit(messages), tools, rendering, has_video)
        items = self._in_order(items, self._marker.findall(text))
        item_texts = self._numbered(items)
        text = self._marker.sub(lambda _: next(item_texts), text)
        has_bos = begins_with_bos(self._renderer, text)
        adds_tokens = bool(rendering.add_special_tokens or (self._adds_special_tokens and not has_bos))
        return RenderedChat(self.tokenizer.encode(text, adds_tokens, max_tokens), items)

    def _numbered(self, items: list[Item]) -> Iterator[str]:
        earlier = Counter[Modality]()
        for item in items:
            assert self._processor
            yield self._processor.numbered(item.text, earlier[item.modality])
            earlier[item.modality] += 1

    def _in_order(self, items: list[Item], markers: list[str]) -> list[Item]:
        """Some templates put a message's images before its videos."""
        expected = [self._markers[item.modality] for item in items]
        if sorted(markers) != sorted(expected):
            raise RequestError("the model's chat template has no place for some of this media", param="messages")
        waiting: dict[str, deque[Item]] = {marker: deque() for marker in expected}
        for marker, item in zip(expected, items, strict=True):
            waiting[marker].append(item)
        return [waiting[marker].popleft() for marker in markers]

    def _render(
        self, messages: list[ChatMessage], tools: Sequence[Tool], rendering: Rendering = _PLAIN, has_video: bool = False
    ) -> str:
        if not self._source:
            raise RequestError("the model has no chat template; use /v1/completions", param="messages")
        try:
            text: str = self._renderer.apply_chat_template(
                list(map(self._message, messages)),
                tools=map_strings(self.tokenizer.hide, [tool.description_for_model for tool in tools]) or None,
                chat_template=self._video_template if has_video else self._template,
                add_generation_prompt=rendering.add_generation_prompt,
                continue_final_message=rendering.continue_final_message,
                tokenize=False,
                **map_strings(self.tokenizer.hide_setting, rendering.variables),
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            reason = str(error).partition("Final message to continue")[0][:400]  # which the whole chat follows
            raise RequestError(
                f"the model's chat template refuses these messages: {reason}", param="messages"
            ) from error
        return text

    def _sampled(self, messages: list[ChatMessage], tools: Sequence[Tool]) -> str:
        with suppress(RequestError):
            return self._render(messages, tools)
        return ""

    def _prints(self, messages: list[ChatMessage]) -> bool:
        """Whether all that they say reaches the prompt, with tools and without."""
        said = [str(part) for message in messages for part in message.parts]
        said += [call.id for message in messages for call in message.tool_calls]  # their arguments hold these
        texts = [self._sampled(messages, tools) for tools in ((), _SAMPLE_TOOLS if self._has_calls else ())]
        return all(each in text for text in texts for each in said)

    def _prints_parts(self, role: str, count: int) -> bool:
        """Whether it prints so many texts as those texts, and not only the first, nor their list."""
        parts = ["firstpart", "secondpart"][:count]
        messages = [
            replace(each, parts=[*parts]) if each.role == role else each for each in sample(_SAMPLE_TURNS[role])
        ]
        text = self._sampled(messages, ())
        return all(part in text for part in parts) and not re.search(r"""text['"]: ['"]firstpart""", text)

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        hide = self.tokenizer.hide
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.reasoning:
            fields["reasoning"] = fields["reasoning_content"] = hide(message.reasoning)
        if message.name:
            fields["name"] = hide(message.name)
        if message.role == "tool":
            fields["tool_call_id"] = _short_id(message.tool_call_id or "")
        if message.tool_calls:
            fields["tool_calls"] = list(map(self._call, message.tool_calls))
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        """Templates write the arguments again, and many take only an object. A broken call must not end the chat."""
        arguments: dict[str, Any] = {}
        with suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(call.arguments, type=dict)
        function = map_strings(self.tokenizer.hide, {"name": call.name, "arguments": arguments})
        return {"id": _short_id(call.id), "type": "function", "function": function}

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        texts = [part for part in message.parts if isinstance(part, str)]
        if message.role not in self._roles_with_parts and len(texts) == len(message.parts):
            text = self.tokenizer.hide("\n".join(texts))
            return [{"type": "text", "text": text}] if message.role in self._roles_with_one_part else text
        return [
            {"type": "text", "text": self.tokenizer.hide(part)}
            if isinstance(part, str)
            else {"type": part.kind, part.kind: ""}
            for part in message.parts or [""]
        ]


def _short_id(id_: str) -> str:
    return blake3(id_.encode()).hexdigest()[:_ID_CHARACTERS]
