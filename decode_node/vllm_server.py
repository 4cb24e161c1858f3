"""The decode node on vLLM: its connector reads the KV, and prefill's room confirms that the copy is good."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.engine.vllm.job import Handoff, Job, Report
from common.models.weights import Weights
from common.node.server import OverloadedError
from common.node.vllm_server import VllmServer
from common.rpc.protocol import AttemptMessage, Decode, Decoding, FailureKind, Load, LocalPrefill, Start
from common.rpc.rooms import Transport
from common.transfer.inbox import Destination
from decode_node.base import DecodeNode
from decode_node.settings import DecodeSettings


@dataclass
class _Request:
    work: Decoding
    handoff: Handoff | None
    """None if this node computes the prompt."""
    next_index: int = 0
    """In the request's output. 0 until prefill's token has come."""
    has_kv: bool = False
    to_compute: int = 0
    """Tokens of its prompt."""


class VllmDecodeServer(VllmServer, DecodeNode):
    def __init__(self, settings: DecodeSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.max_batch = settings.max_batch
        self._requests: dict[int, _Request] = {}

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int:
        return await self.start_engine(checkpoint, compute, None, max_num_seqs=self.settings.max_batch)

    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        request = self._requests.get(message.attempt)
        if isinstance(message, Decode) and request is None:
            self._add(message)
        elif isinstance(message, LocalPrefill) and request is None:
            self._add_local(message)
        elif isinstance(message, Start) and request and request.handoff and not request.next_index:
            self._start(request, message.token)
        else:
            raise ValueError(f"a decode node did not expect {type(message).__name__}")

    def drop(self, attempt: int, reason: str) -> None:
        if request := self._requests.pop(attempt, None):
            self.quota.give_back(request.work.tenant)
            if request.handoff:
                self.inbox.leave(request.handoff.room.bootstrap_room, reason)
            self.command(partial(self.engine.remove, attempt))

    def apply(self, report: Report) -> None:
        for attempt, cached_tokens in report.accepted.items():
            self.accept(attempt, cached_tokens)
            if request := self._requests.get(attempt):
                request.to_compute = len(request.work.token_ids) - cached_tokens
        for attempt, count in report.scheduled.items():
            if request := self._requests.get(attempt):
                request.to_compute = max(0, request.to_compute - count)
        for attempt in (*report.failed, *report.stalled, *report.declined):
            if (request := self._requests.get(attempt)) and request.handoff:
                reason = "the KV did not arrive: vLLM could not read it; see that node's log"
                self.fail(attempt, FailureKind.TRANSFER, reason)
            elif attempt in report.failed:
                self.fail(attempt, FailureKind.INTERNAL, "vLLM failed it")
            elif attempt in report.declined:
                self.decline(attempt)
            else:  # the cache has lost its media since it was accepted
                self.preempt(attempt)
        for attempt in (*report.received, *report.tokens):  # a prompt that was cached here needs no read
            if (request := self._requests.get(attempt)) and request.handoff and not request.has_kv:
                request.has_kv = True
                self.inbox.landed(request.handoff.room.bootstrap_room)
        emitted = []
        for attempt, tokens in report.tokens.items():
            if request := self._requests.get(attempt):
                emitted += [(attempt, index, *drawn) for index, drawn in enumerate(tokens, request.next_index)]
                request.next_index += len(tokens)
        self.emit(emitted)
        for attempt in report.preempted:
            self.preempt(attempt)

    def load(self) -> Load:
        running = sum(request.has_kv for request in self._requests.values())
        return Load(
            running=running,
            waiting=len(self._requests) - running,
            kv_blocks_used=self.blocks_used,
            kv_blocks_total=self.engine.blocks,
        )

    def sequences(self) -> Iterator[tuple[Decoding, int]]:
        return ((request.work, request.to_compute) for request in self._requests.values())

    def _add(self, work: Decode) -> None:
        if not work.is_resumed and not self.quota.has_room(work.tenant, self.settings.max_waiting + self.max_batch):
            raise OverloadedError
        work.check(self.engine.vocabulary, self.engine.max_tokens)
        try:
            handoff = msgspec.msgpack.decode(work.ticket, type=Handoff)
        except msgspec.DecodeError as error:
            raise ValueError(f"the KV ticket is not from a vllm engine: {error}") from error
        work.check_room(handoff.room)
        handoff.check(len(work.token_ids), self.engine.block_sizes)
        self.inbox.pull(handoff.room, Destination(None, [], partial(self._room_closed, work.attempt)))
        self._requests[work.attempt] = _Request(work, handoff)
        self.quota.take(work.tenant)

    def _add_local(self, work: LocalPrefill) -> None:
        work.check(self.engine.vocabulary, self.engine.max_tokens)
        request = _Request(work, None, len(work.token_ids) - work.prompt_tokens, has_kv=True)
        self._requests[work.attempt] = request
        self.quota.take(work.tenant)
        self._submit(request, work.token_ids, None)

    def _start(self, request: _Request, token: int) -> None:
        work = request.work
        assert isinstance(work, Decode) and request.handoff
        if token >= self.engine.vocabulary:
            raise ValueError("the first token is outside the vocabulary")
        request.next_index = len(work.token_ids) + 1 - work.prompt_tokens
        if not work.sampling.finish_reason(token, request.next_index):
            self._submit(request, [*work.token_ids, token], request.handoff.connector.as_parameters(work.source.host))

    def _submit(self, request: _Request, token_ids: list[int], connector: dict[str, Any] | None) -> None:
        work = request.work
        positions = np.tile(np.arange(len(token_ids)) + work.position_delta, (3, 1))  # true only after the media
        job = Job(
            work, token_ids, work.sampling.max_tokens - request.next_index, work.media_spans, positions, connector
        )
        self.command(partial(self.engine.add, job))

    def _room_closed(self, attempt: int, failure: str | None) -> None:
        if failure:
            self.fail(attempt, FailureKind.TRANSFER, f"the KV did not arrive: {failure}")
        else:
            self.transports.note_used(Transport.NIXL)
            self.command(partial(self.engine.confirm, attempt))
