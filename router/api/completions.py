"""`POST /v1/completions`."""

import codecs
from collections import defaultdict
from typing import ClassVar

from router.api.replies import ErrorBody, TextChoice, TextCompletion, TextLogprobs
from router.api.schema import CompletionBody
from router.api.streaming import GenerationEndpoint, Writer
from router.generation.choices import Choices
from router.generation.output import Step
from router.request import ChatRequest


class Completions(GenerationEndpoint[CompletionBody]):
    """Continue a text, with no chat template."""

    body_type = CompletionBody
    replies: ClassVar = {"application/json": TextCompletion, "text/event-stream": TextCompletion | ErrorBody}

    def writer(self, body: CompletionBody, request: ChatRequest, choices: Choices) -> Writer:
        return _TextWriter(body, request, choices)


class _TextLength:
    """Counts the characters that tokens have begun. A token may hold part of one, or bytes that are no UTF-8."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._finished = 0

    @property
    def characters(self) -> int:
        unfinished, _ = self._decoder.getstate()
        return self._finished + bool(unfinished)

    def add(self, token: bytes) -> None:
        self._finished += len(self._decoder.decode(token))


class _TextWriter(Writer):
    id_prefix = "cmpl"

    def __init__(self, body: CompletionBody, request: ChatRequest, choices: Choices) -> None:
        super().__init__(body, request, choices)
        self._echoes = bool(body.echo)
        self._opened: set[int] = set()
        self._lengths: defaultdict[int, _TextLength] = defaultdict(_TextLength)

    def whole(self, steps: list[list[Step]]) -> TextCompletion:
        return self._chunk(*map(self._choice, steps)) | {"usage": self.usage()}

    def chunks(self, step: Step) -> list[TextCompletion]:
        choice = self._choice([step])
        has_news = choice["text"] or step.finish_reason or step.logprobs or self.with_ids
        return [self._chunk(choice)] if has_news else []

    def logprobs(self, step: Step) -> TextLogprobs | None:
        if step.logprobs is None:
            return None
        chosen, length = self.logprob(step.token, step.logprobs.chosen), self._lengths[step.index]
        best = [*(self.logprob(*each) for each in step.logprobs.best), chosen]
        table = TextLogprobs(
            tokens=[chosen["token"]],
            token_logprobs=[chosen["logprob"]],
            top_logprobs=[{each["token"]: each["logprob"] for each in best}],
            text_offset=[length.characters],
        )
        if step.token not in self.reading.hidden_tokens:
            length.add(bytes(chosen["bytes"]))
        return table

    def empty_chunk(self) -> TextCompletion:
        return self._chunk()

    def _chunk(self, *choices: TextChoice) -> TextCompletion:
        return TextCompletion(
            id=self.id,
            created=self.created,
            model=self.model,
            system_fingerprint=self.fingerprint,
            object="text_completion",
            choices=list(choices),
        )

    def _choice(self, steps: list[Step]) -> TextChoice:
        index, is_first = steps[0].index, steps[0].index not in self._opened
        self._opened.add(index)
        choice: TextChoice = {
            "index": index,
            "text": (self._prompt(index) if self._echoes and is_first else "") + "".join(step.text for step in steps),
            "logprobs": self.logprobs(steps[0]),
            "finish_reason": steps[-1].finish_reason,
        }
        if steps[-1].stop_reason is not None:
            choice["stop_reason"] = steps[-1].stop_reason
        if self.with_ids:
            choice["token_ids"] = [step.token for step in steps]
        if self.with_ids and is_first:
            choice["prompt_token_ids"] = self.choices.each[index].answer.prompt.token_ids
        return choice

    def _prompt(self, index: int) -> str:
        prompt = self.request.texts[index // self.request.n]
        return prompt if isinstance(prompt, str) else str(self.choices.model.tokenizer.decode(prompt))
