"""`POST /v1/chat/completions`."""

import secrets
from itertools import groupby
from typing import ClassVar

from router.api.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatLogprobs,
    ChoiceHead,
    ErrorBody,
    MessageReply,
    ToolCallReply,
)
from router.api.schema import ChatCompletionBody
from router.api.streaming import GenerationEndpoint, Writer
from router.generation.choices import Choices
from router.generation.output import ReasoningDelta, Step
from router.prompt.tools.parser import CallDelta
from router.request import ChatRequest


class ChatCompletions(GenerationEndpoint[ChatCompletionBody]):
    """Answer a conversation, which may hold images, video and sound."""

    body_type = ChatCompletionBody
    replies: ClassVar = {"application/json": ChatCompletion, "text/event-stream": ChatCompletionChunk | ErrorBody}

    def writer(self, body: ChatCompletionBody, request: ChatRequest, choices: Choices) -> Writer:
        return _ChatWriter(body, request, choices)


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatCompletionBody, request: ChatRequest, choices: Choices) -> None:
        super().__init__(body, request, choices)
        self._hides_reasoning = body.include_reasoning is False and self.reading.reasoning is not None
        """Then, as on vLLM, there are no logprobs or token ids either, which would spell it out."""
        self._opened = 0

    def whole(self, steps: list[list[Step]]) -> ChatCompletion:
        choices: list[ChatChoice] = []
        for own in steps:
            message: MessageReply = {"role": "assistant", **self._message(own)}
            for call in message.get("tool_calls", ()):
                del call["index"]
            choices.append({**self._choice_head(own), "message": message, "logprobs": None})
        reply = ChatCompletion(
            id=self.id,
            created=self.created,
            model=self.model,
            system_fingerprint=self.fingerprint,
            object="chat.completion",
            choices=choices,
            usage=self.usage(),
        )
        if self.with_ids:
            reply["prompt_token_ids"] = self.choices.each[0].answer.prompt.token_ids
        return reply

    def chunks(self, step: Step) -> list[ChatCompletionChunk]:
        chunks = []
        while self._opened <= step.index:  # in order, because the `openai` client appends each new choice to a list
            role: MessageReply = {"role": "assistant", "content": ""}
            chunks.append(self._chunk({"index": self._opened, "delta": role, "logprobs": None, "finish_reason": None}))
            if self.with_ids and not self._opened:
                chunks[0]["prompt_token_ids"] = self.choices.each[0].answer.prompt.token_ids
            self._opened += 1
        delta = self._message([step])
        if any(delta.values()) or step.finish_reason or step.logprobs or self.with_ids:
            chunks.append(self._chunk({**self._choice_head([step]), "delta": delta, "logprobs": self.logprobs(step)}))
        return chunks

    def logprobs(self, step: Step) -> ChatLogprobs | None:
        if step.logprobs is None or self._hides_reasoning:
            return None
        best = [self.logprob(*each) for each in step.logprobs.best]
        return {"content": [{**self.logprob(step.token, step.logprobs.chosen), "top_logprobs": best}]}

    def empty_chunk(self) -> ChatCompletionChunk:
        return self._chunk()

    def _chunk(self, *choices: ChatChunkChoice) -> ChatCompletionChunk:
        return ChatCompletionChunk(
            id=self.id,
            created=self.created,
            model=self.model,
            system_fingerprint=self.fingerprint,
            object="chat.completion.chunk",
            choices=list(choices),
        )

    def _message(self, steps: list[Step]) -> MessageReply:
        deltas = [delta for step in steps for delta in step.deltas]
        message: MessageReply = {"content": "".join(delta for delta in deltas if isinstance(delta, str))}
        thoughts = [each.text for each in deltas if isinstance(each, ReasoningDelta)]
        if thoughts and not self._hides_reasoning:
            message["reasoning"] = "".join(thoughts)
        if calls := _calls([delta for delta in deltas if isinstance(delta, CallDelta)]):
            message["content"], message["tool_calls"] = message["content"] or None, calls
        return message

    def _choice_head(self, steps: list[Step]) -> ChoiceHead:
        last = steps[-1]
        head: ChoiceHead = {"index": last.index, "finish_reason": last.finish_reason}
        if last.stop_reason is not None:
            head["stop_reason"] = last.stop_reason
        if self.with_ids and not self._hides_reasoning:
            head["token_ids"] = [step.token for step in steps]
        return head


def _calls(deltas: list[CallDelta]) -> list[ToolCallReply]:
    calls = []
    for index, run in groupby(deltas, lambda delta: delta.index):
        first, *others = run
        arguments = "".join(delta.arguments for delta in (first, *others))
        call: ToolCallReply = {"index": index, "function": {"arguments": arguments}}
        if first.name:
            call["id"], call["type"], call["function"]["name"] = f"call_{secrets.token_hex(12)}", "function", first.name
        calls.append(call)
    return calls
