"""Runs each of the answers that a request asks for."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from common.api.fields import Usage
from common.scheduling.sampling_params import SamplingParams
from router.deadlines.policy import Reservation
from router.generation.output import Output, Step
from router.generation.retry_loop import Answer, Generator
from router.prompt.chat_model import ChatModel
from router.request import ChatRequest

_HEAVY_TOKENS = 1000


@dataclass(frozen=True)
class Choice:
    index: int
    answer: Answer
    sampling: SamplingParams
    reservation: Reservation
    output: Output


class Choices:
    """Choice `i` answers prompt `i // n`. Up to `concurrency` run at once, and the others wait in the router."""

    def __init__(
        self, request: ChatRequest, model: ChatModel, generator: Generator, each: list[Choice], concurrency: int
    ) -> None:
        self.model = model
        self.each = each
        self._request = request
        self._generator = generator
        self._concurrency = concurrency

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, and only when it has been computed."""
        firsts = [choice.answer for choice in self.each[:: self._request.n] if choice.answer.token_ids]
        return Usage(
            input_tokens=sum(len(answer.prompt.token_ids) for answer in firsts),
            output_tokens=sum(len(choice.answer.token_ids) for choice in self.each),
            cached_tokens=sum(answer.cached_tokens for answer in firsts),
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.answer.prompt.token_ids) for choice in self.each[:: self._request.n])

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.output.reasoning_tokens for choice in self.each)

    def steps(self) -> AsyncGenerator[Step, None]:
        """Closing this cancels the work on every node."""
        return self._steps(self.each[0]) if len(self.each) == 1 else self._merged()

    async def _steps(self, choice: Choice) -> AsyncGenerator[Step, None]:
        model, request, answer, sampling = self.model, self._request, choice.answer, choice.sampling
        arrival_ns = request.qos.arrival_ns + choice.index
        async with aclosing(self._generator.tokens(answer, sampling, arrival_ns, choice.reservation)) as tokens:
            async for token, logprobs in tokens:
                request.qos.claim.begin_answer()
                step = choice.output.step(token, logprobs, answer.has_more)
                if step.finish_reason:
                    break
                yield step
        model.admission.release(choice.reservation)
        if not request.ignore_eos:
            model.admission.note_length(len(answer.token_ids), was_cut=step.finish_reason == "length")
        if sampling.grammar and token in model.eos_token_ids:  # a node whose matcher gives up can only end the answer
            await model.check_answer(request, sampling.grammar, answer.token_ids[:-1])
        yield step  # after the nodes were told, so that a slow reader holds nothing of theirs

    async def _merged(self) -> AsyncGenerator[Step, None]:
        n, queue = self._request.n, asyncio.Queue[Step | Exception](len(self.each))
        are_cached = [asyncio.Event() for _ in self.each[::n]]
        starting, places = asyncio.Lock(), asyncio.Semaphore(self._concurrency)

        async def pump(choice: Choice) -> None:
            if choice.index % n:  # it will find the first one's prompt in the cache
                await are_cached[choice.index // n].wait()
            await places.acquire()
            try:
                if _is_heavy(choice):  # these start in turns of the event loop of their own
                    async with starting:
                        await asyncio.sleep(0)
                async with aclosing(self._steps(choice)) as steps:
                    async for step in steps:
                        are_cached[choice.index // n].set()
                        await queue.put(step)
            except Exception as error:
                await queue.put(error)
            else:
                places.release()

        tasks, unfinished = [asyncio.create_task(pump(choice)) for choice in self.each], len(self.each)
        try:
            while unfinished:
                if isinstance(step := await queue.get(), Exception):
                    raise step
                unfinished -= bool(step.finish_reason)
                yield step
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _is_heavy(choice: Choice) -> bool:
    """Whether its message to a node is large."""
    sampling = choice.sampling
    return bool(sampling.logit_bias or sampling.grammar) or len(choice.answer.prompt.token_ids) > _HEAVY_TOKENS
