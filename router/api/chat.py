"""`POST /v1/chat/completions`."""

import secrets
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
from router.generation.choices import Choices, Step
from router.prompt.tools.parser import CallParser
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
        names = {tool.name for tool in request.tools}
        self._parsers = [CallParser(names) for _ in choices.each] if names else None
        self._has_content = not request.must_call  # else it is only the tags of a call that was cut short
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
        if step.logprobs is None:
            return None
        best = [self.logprob(*each) for each in step.logprobs.best]
        return {"content": [{**self.logprob(step.token, step.logprobs.chosen), "top_logprobs": best}]}

    def empty_chunk(self) -> ChatCompletionChunk:
        return self._chunk()

    def _chunk(self, *choices: ChatChunkChoice) -> ChatCompletionChunk:
        return ChatCompletionChunk(
            id=self.id, created=self.created, model=self.model, object="chat.completion.chunk", choices=list(choices)
        )

    def _message(self, steps: list[Step]) -> MessageReply:
        text, last = "".join(step.text for step in steps), steps[-1]
        if not self._parsers:
            return {"content": text}
        content, calls = "", dict[int, ToolCallReply]()
        for delta in self._parsers[last.index].add(text, bool(last.finish_reason)):
            if isinstance(delta, str):
                content += delta if self._has_content else ""
                continue
            call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += delta.arguments
            if delta.name:
                call["id"], call["type"], call["function"]["name"] = (
                    f"call_{secrets.token_hex(12)}",
                    "function",
                    delta.name,
                )
        return {"content": content or None, "tool_calls": list(calls.values())} if calls else {"content": content}

    def _choice_head(self, steps: list[Step]) -> ChoiceHead:
        """Call this after `_message`."""
        last = steps[-1]
        head: ChoiceHead = {"index": last.index, "finish_reason": last.finish_reason}
        if last.finish_reason == "stop" and self._parsers and self._parsers[last.index].calls:
            head["finish_reason"] = "tool_calls"
        if self.with_ids:
            head["token_ids"] = [step.token for step in steps]
        return head
