"""Tokenizes a rendered chat so that only the template can write control tokens.

A user may type `<image>` or `<|im_start|>`, and that must stay text. The prompt is tokenized in one piece,
as the reference does, by a tokenizer that knows each control token only under a secret alias. Control
tokens from the template are swapped for their aliases; typed ones are hidden from that swap.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from router.errors import too_long

_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS = 100_000, 5
_TOKENS_PER_CUT, _SLACK = 32, 2  # a cut adds tokens, and so does a control token that is counted as text


class SafeTokenizer:
    def __init__(self, tokenizer: Tokenizer, placeholders: Iterable[str], markers: Collection[str]) -> None:
        """`placeholders` stand for rows of media in a prompt, and `markers` for whole items in a template's text."""
        secret = f"\ue000{secrets.token_hex(8)}"
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = {token.content: token for token in self._tokenizer.get_added_tokens_decoder().values()}
        self._tokenizer.add_special_tokens([name for name in placeholders if not added[name].special])
        self._tokenizer.encode_special_tokens = True  # that is: as plain text
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        controls = {id_: t for id_, t in self._tokenizer.get_added_tokens_decoder().items() if t.special}
        self._aliases = {token.content: f"{secret}{id_};" for id_, token in controls.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in controls.values()
            ]
        )
        self._real_ids = {self._tokenizer.token_to_id(self._aliases[t.content]): id_ for id_, t in controls.items()}
        self._control = any_of(self._aliases)
        reserved = {*self._aliases, *markers}  # a marker need not be a token
        self._reserved = any_of(name for name in reserved if name in self._aliases or not self._control.search(name))
        self._beginnings = {name[:length] for name in reserved for length in range(1, len(name))}
        self._brackets = any_of({name[0] for name in reserved if not name[0].isalnum()})
        self._longest_reserved = max(map(len, reserved), default=0)
        self._break = f"{secret}!"

    def hide(self, text: str) -> str:
        """A client's text, as the template gets it."""
        text = self._reserved.sub(lambda match: match[0][0] + self._break + match[0][1:], text)
        # The next part could complete a control token that this one begins.
        is_open = any(text[-length:] in self._beginnings for length in range(1, self._longest_reserved))
        return text + self._break if is_open else text

    def hide_setting(self, text: str) -> str:
        """As `hide`, for a text that a template may put in lower case, or otherwise rewrite."""
        return self.hide(self._brackets.sub(lambda match: match[0] + self._break, text))

    def encode(self, text: str, add_special_tokens: bool, max_tokens: float) -> list[int]:
        text = self._control.sub(lambda match: self._aliases[match[0]], text).replace(self._break, "")
        self.check_tokens(text, max_tokens)
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # no GIL
        return [self._real_ids.get(id_, id_) for id_ in encoding.ids]

    def check_length(self, characters: int, max_tokens: int, messages: int = 0) -> None:
        """Refuse text that cannot fit, without tokenizing it."""
        if messages + characters / self._longest_token > max_tokens:
            raise too_long(max_tokens)

    def check_tokens(self, text: str, max_tokens: float) -> None:
        """Refuse a long text once a part is too much. Tokenizing it whole takes a hundred times its size."""
        if len(text) <= max(_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * max_tokens):
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            (encoding,) = self._tokenizer.encode_batch_fast([text[start : start + _SLICE_CHARACTERS]])
            tokens += len(encoding) - _TOKENS_PER_CUT
            if tokens > _SLACK * max_tokens:
                raise too_long(int(max_tokens))


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Of a JSON value, its keys too."""
    if isinstance(value, dict):
        return {change(name): map_strings(change, each) for name, each in value.items()}
    if isinstance(value, list):
        return [map_strings(change, each) for each in value]
    return change(value) if isinstance(value, str) else value
