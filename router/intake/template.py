"""Renders and tokenizes a chat so that only the template can write control tokens.

A user may type `<image>` or `<|im_start|>`, and that must stay text. The prompt is tokenized in one piece,
as the reference does, by a tokenizer that knows each control token only under a secret alias. Control
tokens from the template are swapped for their aliases; typed ones are hidden from that swap.
"""

import re
import secrets
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from common.errors import StartupError
from router.errors import RequestError, too_long
from router.request import ChatMessage


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str | None, marker: str | None) -> None:
        """`marker` is the token that the template writes for an image, or None for a text-only model."""
        self._renderer = tokenizer
        self._template = template or tokenizer.chat_template
        self._marker = marker
        if not self._template:
            raise StartupError("the model has no chat template")
        self._secret = f"\ue000{secrets.token_hex(8)}"
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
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
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = {name[:length] for name in self._aliases for length in range(1, len(name))}
        self._longest_control = max(map(len, self._aliases), default=0)
        self._break = f"{self._secret}!"

    def check_length(self, messages: list[ChatMessage], max_tokens: int) -> None:
        """Refuse text that cannot fit, without tokenizing it."""
        characters = sum(len(part) for message in messages for part in message.parts if isinstance(part, str))
        if len(messages) + characters / self._longest_token > max_tokens:
            raise too_long(f"the prompt is longer than the limit of {max_tokens} tokens")

    def token_ids(self, messages: list[ChatMessage], item_texts: list[str]) -> list[int]:
        """The prompt, with each image's marker replaced by its item's text."""
        conversation = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            text = self._renderer.apply_chat_template(
                conversation, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise RequestError(
                f"the model's chat template refuses these messages: {error}", param="messages"
            ) from error
        if self._marker:
            first, *rest = text.split(self._marker)
            if len(rest) != len(item_texts):
                raise RequestError("the model's chat template has no place for some of these images", param="messages")
            text = first + "".join(item + after for item, after in zip(item_texts, rest, strict=True))
        text = self._control.sub(lambda match: self._aliases[match[0]], text).replace(self._break, "")
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)  # releases the GIL
        return [self._real_ids.get(id_, id_) for id_ in encoding.ids]

    def _content(self, message: ChatMessage) -> str | list[dict[str, str]]:
        if self._marker is None:
            return self._hidden("\n".join(part for part in message.parts if isinstance(part, str)))
        return [
            {"type": "text", "text": self._hidden(part)} if isinstance(part, str) else {"type": "image"}
            for part in message.parts or [""]
        ]

    def _hidden(self, text: str) -> str:
        text = self._control.sub(lambda match: match[0][0] + self._break + match[0][1:], text)
        # The next part could complete a control token that this one begins.
        is_open = any(text[-length:] in self._beginnings for length in range(1, self._longest_control))
        return text + self._break if is_open else text
