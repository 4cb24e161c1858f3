"""Renders and tokenizes a chat so that only the template can write control tokens.

A user may type `<image>` or `<|im_start|>`, and that must stay text. The prompt is tokenized in one piece,
as the reference does, by a tokenizer that knows each control token only under a secret alias. Control
tokens from the template are swapped for their aliases; typed ones are hidden from that swap.
"""

import math
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from common.models.family import Processor
from common.wire import Modality
from router.errors import RequestError, too_long
from router.media.preprocessor import Item
from router.prompt.tools import OPEN
from router.prompt.tools.prompt import as_plain_messages
from router.request import ChatMessage, Tool, ToolCall

_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS = 100_000, 5
_TOKENS_PER_CUT, _SLACK = 32, 2  # a cut adds tokens, and so does a control token that is counted as text


class ChatTemplate:
    def __init__(self, tokenizer: Any, processor: Processor | None = None) -> None:
        self._renderer = tokenizer
        self._template = (processor and processor.reference.chat_template) or tokenizer.chat_template
        self._video_template = (processor and processor.video_template) or self._template
        self._markers = dict(processor.markers) if processor else {}
        self._secret = f"\ue000{secrets.token_hex(8)}"
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = {token.content: token for token in self._tokenizer.get_added_tokens_decoder().values()}
        placeholders = processor.placeholders if processor else ()
        self._tokenizer.add_special_tokens([name for name in placeholders if not added[name].special])
        self._tokenizer.encode_special_tokens = True  # that is: as plain text
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        controls = {id_: t for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        self._aliases = {token.content: f"{self._secret}{id_};" for id_, token in controls.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in controls.values()
            ]
        )
        self._real_ids = {self._tokenizer.token_to_id(self._aliases[t.content]): id_ for id_, t in controls.items()}
        self._control, self._marker = _any_of(self._aliases), _any_of(self._markers.values())
        reserved = {*self._aliases, *self._markers.values()}  # a marker need not be a token
        self._reserved = _any_of(name for name in reserved if name in self._aliases or not self._control.search(name))
        self._beginnings = {name[:length] for name in reserved for length in range(1, len(name))}
        self._longest_reserved = max(map(len, reserved), default=0)
        self._break = f"{self._secret}!"
        self.has_tagged_calls = self._writes_tagged_calls()

    def check_length(self, characters: int, max_tokens: int, messages: int = 0) -> None:
        """Refuse text that cannot fit, without tokenizing it."""
        if messages + characters / self._longest_token > max_tokens:
            raise too_long(f"the prompt is longer than the limit of {max_tokens} tokens")

    def check_tokens(self, text: str, max_tokens: float) -> None:
        """Refuse a long text once a part is too much. Tokenizing it whole takes a hundred times its size."""
        if len(text) <= max(_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * max_tokens):
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            (encoding,) = self._tokenizer.encode_batch_fast([text[start : start + _SLICE_CHARACTERS]])
            tokens += len(encoding) - _TOKENS_PER_CUT
            if tokens > _SLACK * max_tokens:
                raise too_long(f"the prompt is longer than the limit of {max_tokens} tokens")

    def token_ids(
        self, messages: list[ChatMessage], items: list[Item], tools: Sequence[Tool] = (), max_tokens: float = math.inf
    ) -> list[int]:
        """The prompt, with each marker replaced by its item's text."""
        if not self.has_tagged_calls:
            messages, tools = as_plain_messages(messages, tools), ()
        text = self._render(messages, tools, any(item.modality is Modality.VIDEO for item in items))
        if self._marker.findall(text) != [self._markers[item.modality] for item in items]:
            raise RequestError("the model's chat template has no place for some of this media", param="messages")
        item_texts = (item.text for item in items)
        text = self._marker.sub(lambda _: next(item_texts), text)
        # A processor lets the tokenizer add its BOS token, unless the template has written one.
        adds_tokens = bool(self._markers) and not text.startswith(self._renderer.bos_token or self._secret)
        text = self._control.sub(lambda match: self._aliases[match[0]], text).replace(self._break, "")
        self.check_tokens(text, max_tokens)
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=adds_tokens)  # releases the GIL
        return [self._real_ids.get(id_, id_) for id_ in encoding.ids]

    def _render(self, messages: list[ChatMessage], tools: Sequence[Tool], has_video: bool = False) -> str:
        if not self._template:
            raise RequestError("the model has no chat template; use /v1/completions", param="messages")
        try:
            text: str = self._renderer.apply_chat_template(
                list(map(self._message, messages)),
                tools=self._hidden_in([tool.description_for_model for tool in tools]) or None,
                chat_template=self._video_template if has_video else self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except (TemplateError, TypeError, RecursionError) as error:
            raise RequestError(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from error
        return text

    def _writes_tagged_calls(self) -> bool:
        call = ChatMessage("assistant", [""], [ToolCall("called", "{}")])
        messages = [ChatMessage("user", ["?"]), call, ChatMessage("tool", ["returned"])]
        with suppress(RequestError):
            text = self._render(messages, [Tool("offered", "", {"type": "object", "properties": {}}, False)])
            return all(part in text for part in ("offered", f'{OPEN}\n{{"name": "called"', "returned"))
        return False

    def _message(self, message: ChatMessage) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        for call in message.tool_calls:
            arguments = call.arguments
            with suppress(msgspec.DecodeError):  # templates write them as JSON again
                arguments = msgspec.json.decode(arguments)
            function = self._hidden_in({"name": call.name, "arguments": arguments})
            fields.setdefault("tool_calls", []).append({"type": "function", "function": function})
        return fields

    def _hidden_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(name): self._hidden_in(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden_in, value))
        return self._hidden(value) if isinstance(value, str) else value

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        if not self._markers:
            return self._hidden("\n".join(part for part in message.parts if isinstance(part, str)))
        return [
            {"type": "text", "text": self._hidden(part)}
            if isinstance(part, str)
            else {"type": part.kind, part.kind: ""}
            for part in message.parts or [""]
        ]

    def _hidden(self, text: str) -> str:
        text = self._reserved.sub(lambda match: match[0][0] + self._break + match[0][1:], text)
        # The next part could complete a control token that this one begins.
        is_open = any(text[-length:] in self._beginnings for length in range(1, self._longest_reserved))
        return text + self._break if is_open else text


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
