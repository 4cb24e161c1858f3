"""A model as the router knows it: its tokenizer, template and processor, but no weights."""

import asyncio
import json
from typing import Any

from transformers import AutoTokenizer

from common.models.checkpoint import Checkpoint
from router.errors import RequestError, too_long
from router.intake.media import MediaIntake
from router.intake.template import ChatTemplate
from router.request import ChatRequest, ImageRef, Prompt
from router.settings import ServingSettings

_INLINE_CHARACTERS = 2000  # a shorter prompt is tokenized sooner than a thread would wake


class ServedModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings) -> None:
        self.id = checkpoint.id
        self.vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self._media: MediaIntake | None = None
        if checkpoint.family.processor:
            processor = checkpoint.family.processor(checkpoint)
            tokenizer = processor.tokenizer
            self._template = ChatTemplate(tokenizer, processor.chat_template, processor.marker)
            self._marker_id: int | None = tokenizer.convert_tokens_to_ids(processor.marker)
            self._media = MediaIntake(self.id, processor, settings)
        else:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._template = ChatTemplate(tokenizer, None, None)
            self._marker_id = None
        self.tokenizer = tokenizer.backend_tokenizer
        self.eos_token_ids = _eos_token_ids(checkpoint, tokenizer)

    @property
    def has_tower(self) -> bool:
        return self._media is not None

    async def prompt(self, request: ChatRequest, max_tokens: int) -> Prompt:
        """Raises RequestError unless the prompt leaves room for a token within `max_tokens`."""
        self._template.check_length(request.messages, max_tokens)
        parts = [part for message in request.messages for part in message.parts]
        images = [part for part in parts if isinstance(part, ImageRef)]
        if images and self._media is None:
            raise RequestError(f"{images[0].where}: {self.id.name} takes only text", param=images[0].where)
        items = await self._media.load(images, request.processor_kwargs, max_tokens) if self._media else []
        texts = [item.text for item in items]
        if sum(len(part) + 1 for part in parts if isinstance(part, str)) < _INLINE_CHARACTERS:
            compact = self._template.token_ids(request.messages, texts)
        else:
            compact = await asyncio.to_thread(self._template.token_ids, request.messages, texts)
        prompt = Prompt(self.id, [], [])
        pieces = (piece for item in items for piece in item.pieces)
        for token in compact:
            if token == self._marker_id:
                piece = next(pieces)
                prompt.pieces.append((len(prompt.token_ids), piece))
                prompt.token_ids.extend([token] * piece.rows)
            else:
                prompt.token_ids.append(token)
        if len(prompt.token_ids) >= max_tokens:
            raise too_long(
                f"the prompt has {len(prompt.token_ids)} tokens, and the limit is {max_tokens} with the answer"
            )
        return prompt


def _eos_token_ids(checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    """The tokens at which `generate` stops, or the tokenizer's if the checkpoint names none."""
    path = checkpoint.folder / "generation_config.json"
    ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    ids = tokenizer.eos_token_id if ids is None else ids
    return frozenset([ids] if isinstance(ids, int) else ids or [])
