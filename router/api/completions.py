"""`POST /v1/completions`."""

from collections import Counter
from typing import ClassVar

from router.api.replies import ErrorBody, TextChoice, TextCompletion, TextLogprobs
from router.api.schema import CompletionBody
from router.api.streaming import GenerationEndpoint, Writer
from router.generation.choices import Choices, Step
from router.request import ChatRequest


class Completions(GenerationEndpoint[CompletionBody]):
    """Continue a text, with no chat template."""

    body_type = CompletionBody
    replies: ClassVar = {"application/json": TextCompletion, "text/event-stream": TextCompletion | ErrorBody}

    def writer(self, body: CompletionBody, request: ChatRequest, choices: Choices) -> Writer:
        return _TextWriter(body, request, choices)


class _TextWriter(Writer):
    id_prefix = "cmpl"

    def __init__(self, body: CompletionBody, request: ChatRequest, choices: Choices) -> None:
        super().__init__(body, request, choices)
        self._echoes = bool(body.echo)
        self._opened: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def whole(self, steps: list[list[Step]]) -> TextCompletion:
        return self._chunk(*map(self._choice, steps)) | {"usage": self.usage()}

    def chunks(self, step: Step) -> list[TextCompletion]:
        choice = self._choice([step])
        has_news = choice["text"] or step.finish_reason or step.logprobs or self.with_ids
        return [self._chunk(choice)] if has_news else []

    def empty_chunk(self) -> TextCompletion:
        return self._chunk()

    def _chunk(self, *choices: TextChoice) -> TextCompletion:
        return TextCompletion(
            id=self.id, created=self.created, model=self.model, object="text_completion", choices=list(choices)
        )

    def _choice(self, steps: list[Step]) -> TextChoice:
        index, is_first = steps[0].index, steps[0].index not in self._opened
        self._opened.add(index)
        choice: TextChoice = {
            "index": index,
            "text": (self._prompt(index) if self._echoes and is_first else "") + "".join(step.text for step in steps),
            "logprobs": None if self.request.logprobs is None else self._logprobs(steps),
            "finish_reason": steps[-1].finish_reason,
        }
        if self.with_ids:
            choice["token_ids"] = [step.token for step in steps]
        if self.with_ids and is_first:
            choice["prompt_token_ids"] = self.choices.each[index].answer.prompt.token_ids
        return choice

    def _prompt(self, index: int) -> str:
        prompt = self.request.texts[index // self.request.n]
        return prompt if isinstance(prompt, str) else str(self.choices.model.tokenizer.decode(prompt))

    def _logprobs(self, steps: list[Step]) -> TextLogprobs:
        table: TextLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in steps:
            assert step.logprobs
            chosen = self.logprob(step.token, step.logprobs.chosen)
            best = [*(self.logprob(*each) for each in step.logprobs.best), chosen]
            table["tokens"].append(chosen["token"])
            table["token_logprobs"].append(chosen["logprob"])
            table["top_logprobs"].append({each["token"]: each["logprob"] for each in best})
            table["text_offset"].append(self._offsets[step.index])
            self._offsets[step.index] += sum(byte & 0xC0 != 0x80 for byte in chosen["bytes"])  # characters begun
        return table
