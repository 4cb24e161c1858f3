"""A chat model as the router knows it: its tokenizer, template and processor, but no weights."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from transformers import AutoTokenizer

from common.config.checkpoint import Checkpoint
from common.engine.grammar import GrammarKey, Grammars
from common.errors import StartupError
from common.models.family import family_of
from common.scheduling.sampling_params import SamplingParams
from router.deadlines.admission import AdmissionController
from router.errors import RequestError, too_long
from router.media.intake import MediaIntake
from router.prompt.output_grammar import output_grammar
from router.prompt.positions import mrope_positions
from router.prompt.template import ChatTemplate
from router.prompt.tools import CLOSE, OPEN
from router.request import ChatRequest, MediaRef, Piece, Prompt, Qos
from router.resources import INLINE_BYTES, SharedResources
from router.settings import ServingSettings

T = TypeVar("T")

_NO_INDEX = "the model needs a tokenizer.json and a stop token"
_GRAMMAR_EFFORT = 10  # times that of as much text
_PART_EFFORT = 20  # as so many characters
_POSITION = re.compile(r"^at \d+\(\d+\): ")  # in our grammar, which the client has not seen
_DEFAULTED = ("temperature", "top_p", "top_k", "repetition_penalty")


class ChatModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings, resources: SharedResources) -> None:
        self.id = checkpoint.id
        self.admission = AdmissionController()
        self.vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.grammars = Grammars(checkpoint.folder, self.vocabulary, self.eos_token_ids)
        self._resources = resources
        self._media: MediaIntake | None = None
        processor = None
        if checkpoint.has_tower and (make_processor := family_of(checkpoint).processor):
            processor = make_processor(checkpoint)
            tokenizer = processor.reference.tokenizer
            self._media = MediaIntake(self.id, processor, resources, settings)
        else:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._modalities = list(processor.markers) if processor else []
        self._placeholders = set(tokenizer.convert_tokens_to_ids(list(processor.placeholders)) if processor else ())
        self._template = ChatTemplate(tokenizer, processor)
        self.tokenizer = tokenizer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added = self.tokenizer.get_added_tokens_decoder().items()
        self._tag_tokens = {t.content: id_ for id_, t in added if t.content in (OPEN, CLOSE) and not t.special}
        self.control_tokens = {id_ for id_, token in added if token.special}
        """They are left out of an answer's text."""
        self.sampling_defaults = _sampling_defaults(checkpoint.generation_config)

    async def grammar(self, request: ChatRequest) -> str | None:
        """Raises RequestError for one that cannot be enforced, before a node finds that out."""
        if request.tools and not request.must_call and not (self._template.has_tagged_calls or self._tag_tokens):
            message = f'{self.id.name} was not taught to call tools in tagged JSON; use "required" or name a tool'
            raise RequestError(f"tool_choice: {message}", param="tool_choice")
        if request.json_schema is None and not request.tools:
            if request.logprobs is not None and not self.grammars.has_index:  # `token_bytes` needs it
                raise RequestError(f"logprobs: {_NO_INDEX}", param="logprobs")
            return None
        size_bytes = len(msgspec.json.encode((request.json_schema, request.tools)))
        return await self.offload_grammar(request, size_bytes, partial(self._checked_grammar, request))

    async def offload_grammar(self, request: ChatRequest, size_bytes: int, work: Callable[[], T]) -> T:
        """For work that may have to compile a grammar of this size."""
        return await self._resources.offload(request.qos.tenant, INLINE_BYTES + _GRAMMAR_EFFORT * size_bytes, work)

    def token_bytes(self, token: int) -> bytes:
        """Also of a token that is only part of a character."""
        return self.grammars.tokenizer.decode_bytes([token])

    async def prompts(self, request: ChatRequest, max_tokens: int) -> list[Prompt]:
        """Raises RequestError unless each leaves room for a token."""
        prompts = [await self._plain_prompt(text, max_tokens, request.qos) for text in request.texts]
        prompts = prompts or [await self._chat_prompt(request, max_tokens)]
        if (longest := max(len(prompt.token_ids) for prompt in prompts)) >= max_tokens:
            raise _no_room(longest, max_tokens)
        return prompts

    def _checked_grammar(self, request: ChatRequest) -> str | None:
        param = "tools" if request.tools else "response_format"
        try:
            grammar = output_grammar(request, self._tag_tokens)
        except RecursionError as error:
            raise RequestError(f"{param}: it is nested too deeply", param=param) from error
        except ValueError as error:
            raise RequestError(f"{param}: {error}", param=param) from error
        if grammar and request.ignore_eos:
            raise RequestError(f"ignore_eos: an answer that follows {param} must be able to end", param="ignore_eos")
        if (grammar or request.logprobs is not None) and not self.grammars.has_index:
            raise RequestError(f"{param}: {_NO_INDEX}", param=param)
        if grammar and (
            reason := self.grammars.rejection_reason(GrammarKey(grammar, request.qos.salt))
        ):
            raise RequestError(f"{param}: {_POSITION.sub('', reason.splitlines()[0])[:400]}", param=param)
        return grammar

    def _encode(self, text: str, max_tokens: int) -> list[int]:
        self._template.check_tokens(text, max_tokens)
        return list[int](self.tokenizer.encode_batch_fast([text])[0].ids)

    async def _plain_prompt(self, text: str | list[int], max_tokens: int, qos: Qos) -> Prompt:
        if isinstance(text, str):
            self._template.check_length(len(text), max_tokens)
            text = await self._resources.offload(qos.tenant, len(text), partial(self._encode, text, max_tokens))
        if len(text) >= max_tokens:
            raise _no_room(len(text), max_tokens)
        if not text:
            raise RequestError("prompt: it is empty, and the model needs tokens to continue", param="prompt")
        if max(text) >= self.vocabulary:
            raise RequestError(f"prompt: the model has only token ids below {self.vocabulary}", param="prompt")
        return Prompt(self.id, text, [], salt=qos.salt)

    async def _chat_prompt(self, request: ChatRequest, max_tokens: int) -> Prompt:
        parts = [part for message in request.messages for part in message.parts]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        characters += sum(len(call.name + call.arguments) for each in request.messages for call in each.tool_calls)
        characters += sum(len(msgspec.json.encode(tool)) for tool in request.tools)
        self._template.check_length(characters, max_tokens, len(request.messages))
        refs = [part for part in parts if isinstance(part, MediaRef)]
        for ref in refs:
            if ref.modality not in self._modalities:
                taken = ", ".join(["text", *(modality.name.lower() for modality in self._modalities)])
                raise RequestError(f"{ref.where}: {self.id.name} takes only {taken}", param=ref.where)
        kwargs, qos = request.processor_kwargs, request.qos
        items = await self._media.load(refs, kwargs, max_tokens, qos) if self._media and (refs or kwargs) else []
        render = partial(self._template.token_ids, request.messages, items, request.tools, max_tokens)
        compact = await self._resources.offload(qos.tenant, characters + _PART_EFFORT * len(parts), render)
        if not items:
            return Prompt(self.id, compact, [], salt=qos.salt)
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
        return Prompt(self.id, token_ids, placed, mrope_positions(len(token_ids), placed), qos.salt)


def _no_room(prompt_tokens: int, max_tokens: int) -> RequestError:
    return too_long(f"the prompt has {prompt_tokens} tokens, and the limit is {max_tokens} with the answer")


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in _DEFAULTED if generation.get(name) not in (None, -1)}
    try:
        msgspec.convert({"max_tokens": 1, **defaults}, SamplingParams)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's generation_config.json: {error}") from error
    return defaults
