"""A chat model as the router knows it: its tokenizer, template and processor, but no weights."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from transformers import AutoTokenizer

from common.config.checkpoint import Checkpoint
from common.engine.grammar import Constraint, GrammarKey, Grammars
from common.errors import StartupError
from common.models.family import family_of
from common.scheduling.sampling_params import SamplingParams
from router.deadlines.admission import AdmissionController
from router.errors import RequestError, refusal, too_long
from router.media.intake import MediaIntake
from router.media.preprocessor import Item
from router.prompt.output_grammar import OutputGrammar
from router.prompt.positions import mrope_positions
from router.prompt.reasoning import Reasoning
from router.prompt.template import ChatTemplate
from router.request import ChatMessage, ChatRequest, MediaRef, Piece, Prompt
from router.resources import INLINE_BYTES, SharedResources
from router.settings import ServingSettings

T = TypeVar("T")

_NO_INDEX = "the model needs a tokenizer.json and a stop token"
_GRAMMAR_EFFORT = 10  # times that of as much text
_PART_EFFORT = 20  # as so many characters
_ENDING_TOKENS = 16
_POSITION = re.compile(r"^at \d+\(\d+\): ")  # in our grammar, which the client has not seen
_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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
        self._template = ChatTemplate(tokenizer, processor, settings.tool_call_parser, settings.reasoning_parser)
        self.tokenizer = tokenizer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tool_format, reasoning = self._template.tool_format, self._template.reasoning_format
        self._reasoning_tags = (reasoning.open, reasoning.close) if reasoning else ()
        tags, added = {*self.tool_format.tags, *self._reasoning_tags}, self.tokenizer.get_added_tokens_decoder().items()
        self._grammar = OutputGrammar(self.tool_format, {t.content: id_ for id_, t in added if t.content in tags})
        self._control_tokens = {token.content: id_ for id_, token in added if token.special}
        self._control_ids = frozenset(self._control_tokens.values())
        self.sampling_defaults = _sampling_defaults(checkpoint.generation_config)

    async def prompts(self, request: ChatRequest, max_tokens: int) -> list[Prompt]:
        """Raises RequestError for one that is far longer than `max_tokens`."""
        prompts = [await self._plain_prompt(text, request, max_tokens) for text in request.texts]
        return prompts or [await self._chat_prompt(request, max_tokens)]

    def reasoning(self, request: ChatRequest, prompt: Prompt) -> Reasoning | None:
        """None if the answer can have none, or if the request has no place for it."""
        form, rendering = self._template.reasoning_format, request.rendering
        if form is None or not request.separates_reasoning:
            return None
        if rendering.continue_final_message:
            said = "".join(part for part in request.messages[-1].parts if isinstance(part, str))
            return Reasoning(form, has_begun=True) if said.rfind(form.open) > said.rfind(form.close) else None
        ending = self.tokenizer.decode(prompt.token_ids[-_ENDING_TOKENS:], skip_special_tokens=False).rstrip()
        return None if ending.endswith(form.close) else Reasoning(form, has_begun=ending.endswith(form.opening))

    def hidden_tokens(self, request: ChatRequest) -> frozenset[int]:
        """The control tokens that are left out of an answer's text: all but those that are looked for in it."""
        if request.keeps_control_tokens:
            return frozenset()
        sought = [*request.stop, *(self.tool_format.tags if request.tools else ())]
        sought += self._reasoning_tags if request.separates_reasoning else ()
        shown = {self._control_tokens[text] for text in sought if text in self._control_tokens}
        return self._control_ids - shown if shown else self._control_ids

    async def grammar(self, request: ChatRequest, reasoning: Reasoning | None) -> str | None:
        """Raises RequestError for one that cannot be enforced, before a node finds that out."""
        if request.logprobs is not None and not self.grammars.has_index:  # `token_bytes` needs it
            raise refusal("logprobs", _NO_INDEX)
        if request.answer_format is None and not request.tools and request.reasoning_budget is None:
            return None
        size_bytes = len(msgspec.json.encode((request.answer_format, request.tools)))
        return await self._offload_grammar(request, size_bytes, partial(self._checked_grammar, request, reasoning))

    async def check_answer(self, request: ChatRequest, grammar: str, output: list[int]) -> None:
        check = partial(Constraint(self.grammars, GrammarKey(grammar, request.qos.salt)).rejection_reason, output)
        if reason := await self._offload_grammar(request, len(grammar), check):
            raise RequestError(f"the answer could not be held to its schema: {reason[:400]}")

    async def bad_words(self, request: ChatRequest) -> tuple[tuple[int, ...], ...]:
        """As on vLLM, each is banned as it is spelled at a text's beginning, and after a space."""

        def spell() -> Iterator[tuple[int, ...]]:
            for word in map(str.lstrip, request.bad_words):
                first, later = (self._encode(text, add_special_tokens=False) for text in (word, f" {word}"))
                if not first:
                    raise refusal("bad_words", "one of them is blank")
                yield from map(tuple, [first, later] if len(later) == len(first) else [first])

        effort = sum(len(word) + _PART_EFFORT for word in request.bad_words)
        return await self._resources.offload(request.qos.tenant, effort, lambda: tuple(spell()))

    def token_bytes(self, token: int) -> bytes:
        """Also of a token that is only part of a character."""
        return self.grammars.tokenizer.decode_bytes([token])

    async def _offload_grammar(self, request: ChatRequest, size_bytes: int, work: Callable[[], T]) -> T:
        """For work that may have to compile a grammar of this size."""
        return await self._resources.offload(request.qos.tenant, INLINE_BYTES + _GRAMMAR_EFFORT * size_bytes, work)

    def _checked_grammar(self, request: ChatRequest, reasoning: Reasoning | None) -> str | None:
        params = ["tools"] * bool(request.tools) + ([request.answer_format.param] if request.answer_format else [])
        param = next(iter(params), "thinking_token_budget")
        try:
            grammar = self._grammar.of(request, reasoning)
        except RecursionError as error:
            raise refusal(param, "it is nested too deeply") from error
        except ValueError as error:
            raise refusal(param, str(error)) from error
        if grammar is None:
            return None
        if request.ignore_eos:
            raise refusal("ignore_eos", f"an answer that follows {param} must be able to end")
        if "allowed_tokens" in request.sampling:
            raise refusal("allowed_token_ids", f"it cannot be combined with {param}")
        if not self.grammars.has_index:
            raise refusal(param, _NO_INDEX)
        if reason := self.grammars.rejection_reason(GrammarKey(grammar, request.qos.salt)):
            raise refusal(param, _POSITION.sub("", reason.splitlines()[0])[:400])
        return grammar

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list[int](self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    async def _plain_prompt(self, text: str | list[int], request: ChatRequest, max_tokens: int) -> Prompt:
        def encode(text: str) -> list[int]:
            self._template.tokenizer.check_tokens(text, max_tokens)
            return self._encode(text, request.rendering.add_special_tokens is not False)

        if isinstance(text, str):
            self._template.tokenizer.check_length(len(text), max_tokens)
            text = await self._resources.offload(request.qos.tenant, len(text), partial(encode, text))
        elif len(text) > max_tokens:
            raise too_long(max_tokens, f"it has {len(text)} tokens")
        elif max(text) >= self.vocabulary:
            raise refusal("prompt", f"the model has only token ids below {self.vocabulary}")
        return Prompt(self.id, text, [], salt=request.qos.salt)

    async def _chat_prompt(self, request: ChatRequest, max_tokens: int) -> Prompt:
        self._template.check(request.rendering)
        parts = [part for message in request.messages for part in message.parts]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        characters += sum(len(call.name + call.arguments) for each in request.messages for call in each.tool_calls)
        characters += sum(len(msgspec.json.encode(tool)) for tool in request.tools)
        self._template.tokenizer.check_length(characters, max_tokens, len(request.messages))
        refs = [part for part in parts if isinstance(part, MediaRef)]
        for ref in refs:
            if ref.modality not in self._modalities:
                taken = ", ".join(["text", *(modality.name.lower() for modality in self._modalities)])
                raise refusal(ref.where, f"{self.id.name} takes only {taken}")
        kwargs, qos = request.processor_kwargs, request.qos
        pages = await self._media.load(refs, kwargs, max_tokens, qos) if self._media and (refs or kwargs) else []
        items = [item for each in pages for item in each]

        def render() -> list[int]:
            messages = with_pages(request.messages, pages) if len(items) > len(refs) else request.messages
            return self._template.token_ids(messages, items, request.tools, request.rendering, max_tokens)

        effort = characters + _PART_EFFORT * len(parts) + len(msgspec.json.encode(request.rendering.variables))
        effort += sum(len(message.reasoning) + len(message.name or "") for message in request.messages)
        compact = await self._resources.offload(qos.tenant, effort, render)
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


def with_pages(messages: list[ChatMessage], pages: list[list[Item]]) -> list[ChatMessage]:
    """A file stands in its message once for each of its pages. `pages` has a list for each file."""
    counts = map(len, pages)

    def repeated(part: str | MediaRef) -> list[str | MediaRef]:
        return [part] * (1 if isinstance(part, str) else next(counts))

    return [replace(message, parts=[each for part in message.parts for each in repeated(part)]) for message in messages]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in _DEFAULTED if generation.get(name) not in (None, -1)}
    try:
        msgspec.convert({"max_tokens": 1, **defaults}, SamplingParams)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's generation_config.json: {error}") from error
    return defaults
