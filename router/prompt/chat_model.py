"""A chat model as the router knows it: its tokenizer, template and processor, but no weights."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import msgspec

from common.config.checkpoint import Checkpoint
from common.engine.grammar import Constraint, GrammarKey, Grammars
from common.models.family import family_of
from router.deadlines.admission import AdmissionController
from router.errors import RequestError, refusal
from router.prompt.builder import PART_EFFORT, PromptBuilder
from router.prompt.generation_config import sampling_defaults
from router.prompt.output_grammar import OutputGrammar
from router.prompt.own_template import read_template
from router.prompt.reasoning import Reasoning
from router.prompt.template import ChatTemplate
from router.request import ChatRequest, Prompt
from router.resources import INLINE_BYTES, SharedResources
from router.settings import ServingSettings

T = TypeVar("T")

_NO_INDEX = "the model needs a tokenizer.json and a stop token"
_GRAMMAR_EFFORT = 10  # times that of as much text
_ENDING_TOKENS = 16
_POSITION = re.compile(r"^at \d+\(\d+\): ")  # in our grammar, which the client has not seen


class ChatModel:
    def __init__(self, checkpoint: Checkpoint, settings: ServingSettings, resources: SharedResources) -> None:
        self.id = checkpoint.id
        self.admission = AdmissionController()
        self.vocabulary: int = checkpoint.config.get_text_config().vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids
        self.grammars = Grammars(checkpoint.folder, self.vocabulary, self.eos_token_ids)
        self._resources = resources
        processor = None
        if checkpoint.has_tower and (make_processor := family_of(checkpoint).processor):
            processor = make_processor(checkpoint)
            tokenizer = processor.reference.tokenizer
        else:
            tokenizer = checkpoint.load_tokenizer()
        is_own = not checkpoint.id.label  # and not one of the registry's
        source = read_template(settings.chat_template) if settings.chat_template and is_own else None
        self._template = ChatTemplate(
            tokenizer, processor, settings.tool_call_parser, settings.reasoning_parser, source
        )
        self.prompts = PromptBuilder(checkpoint, tokenizer, processor, self._template, settings, resources)
        self.tokenizer = tokenizer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tool_format, reasoning = self._template.tool_format, self._template.reasoning_format
        self._reasoning_tags = (reasoning.open, reasoning.close) if reasoning else ()
        tags, added = {*self.tool_format.tags, *self._reasoning_tags}, self.tokenizer.get_added_tokens_decoder().items()
        self._grammar = OutputGrammar(self.tool_format, {t.content: id_ for id_, t in added if t.content in tags})
        self._control_tokens = {token.content: id_ for id_, token in added if token.special}
        self._control_ids = frozenset(self._control_tokens.values())
        self.sampling_defaults = sampling_defaults(checkpoint.generation_config)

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
                first, later = (self.prompts.encode(text, add_special_tokens=False) for text in (word, f" {word}"))
                if not first:
                    raise refusal("bad_words", "one of them is blank")
                yield from map(tuple, [first, later] if len(later) == len(first) else [first])

        effort = sum(len(word) + PART_EFFORT for word in request.bad_words)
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
            first, *rest = reason.splitlines()  # the rest quotes the grammar, and may name a pattern's fault
            fault = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
            raise refusal(param, " ".join([_POSITION.sub("", first), *fault[:1]])[:400])
        return grammar
