"""A chat model as the router knows it: its tokenizer, template and processor, but no weights."""

import asyncio
import json
from contextlib import ExitStack
from typing import Any

import msgspec
from transformers import AutoTokenizer

from common.engine.sampling_params import SamplingParams
from common.errors import StartupError
from common.models.checkpoint import Checkpoint
from router.decoding.pool import DecoderPool
from router.errors import RequestError, too_long
from router.intake.media import MediaIntake
from router.intake.positions import mrope_positions
from router.intake.template import ChatTemplate
from router.request import ChatRequest, MediaRef, Piece, Prompt
from router.settings import ServingSettings

_INLINE_CHARACTERS = 2000  # a shorter prompt is tokenized sooner than a thread would wake
_DEFAULTED = ("temperature", "top_p", "top_k", "repetition_penalty")


class ChatModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings) -> None:
        self.id = checkpoint.id
        self.has_tower = checkpoint.has_tower
        self.vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self._media: MediaIntake | None = None
        processor = None
        if checkpoint.has_tower and checkpoint.family.processor:
            processor = checkpoint.family.processor(checkpoint)
            tokenizer = processor.reference.tokenizer
            self._media = MediaIntake(self.id, processor, DecoderPool(settings.decoder_timeout_s), settings)
        else:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._modalities = list(processor.markers) if processor else []
        self._placeholders = set(tokenizer.convert_tokens_to_ids(list(processor.placeholders)) if processor else ())
        self._template = ChatTemplate(tokenizer, processor)
        self.tokenizer = tokenizer.backend_tokenizer
        path = checkpoint.folder / "generation_config.json"
        generation = json.loads(path.read_bytes()) if path.exists() else {}
        self.eos_token_ids = _eos_token_ids(generation, tokenizer)
        self.sampling_defaults = _sampling_defaults(generation)

    async def prompt(self, request: ChatRequest, max_tokens: int, held: ExitStack) -> Prompt:
        """Raises RequestError unless it leaves room for a token. Its media counts as in use until `held` closes."""
        self._template.check_length(request.messages, max_tokens)
        parts = [part for message in request.messages for part in message.parts]
        refs = [part for part in parts if isinstance(part, MediaRef)]
        for ref in refs:
            if ref.modality not in self._modalities:
                taken = ", ".join(["text", *(modality.name.lower() for modality in self._modalities)])
                raise RequestError(f"{ref.where}: {self.id.name} takes only {taken}", param=ref.where)
        items = await self._media.load(refs, request.processor_kwargs, max_tokens, held) if self._media else []
        if sum(len(part) + 1 for part in parts if isinstance(part, str)) < _INLINE_CHARACTERS:
            compact = self._template.token_ids(request.messages, items)
        else:
            compact = await asyncio.to_thread(self._template.token_ids, request.messages, items)
        token_ids: list[int] = []
        placed: list[tuple[int, Piece]] = []
        pieces = (piece for item in items for piece in item.pieces)
        for token in compact:
            if token in self._placeholders:
                piece = next(pieces)
                placed.append((len(token_ids), piece))
                token_ids.extend([token] * piece.rows)
            else:
                token_ids.append(token)
        if len(token_ids) >= max_tokens:
            raise too_long(f"the prompt has {len(token_ids)} tokens, and the limit is {max_tokens} with the answer")
        return Prompt(self.id, token_ids, placed, mrope_positions(len(token_ids), placed))


def _eos_token_ids(generation: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    """The tokens at which `generate` stops, or the tokenizer's if the checkpoint names none."""
    ids = generation.get("eos_token_id")
    ids = tokenizer.eos_token_id if ids is None else ids
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in _DEFAULTED if generation.get(name) not in (None, -1)}
    try:
        msgspec.convert({"max_tokens": 1, **defaults}, SamplingParams)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's generation_config.json: {error}") from error
    return defaults
