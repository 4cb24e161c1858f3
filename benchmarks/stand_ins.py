"""Nodes that speak the real protocol and compute nothing, so that a benchmark measures the router alone."""

import asyncio
import os
import random
from collections import Counter

from common.node.publisher import Publisher
from common.rpc import protocol
from common.rpc.address import Address, reserve_port
from common.rpc.listener import Listener
from common.rpc.protocol import Role

_PROFILE = [(1, 0.01), (64, 0.02)]


class StandIn:
    """Each has a device of its own. Decode gives every stream a token each `step_s`."""

    def __init__(self, role, model, vocabulary):
        self.address = Address("127.0.0.1", reserve_port())
        self.step_s = 0.0
        self._role, self._vocabulary = role, vocabulary
        self._model = protocol.HostedModel(model, "bfloat16", 8192)
        self._listener = Listener(self.address, self._receive, self._peer_lost)
        self._publisher = Publisher(self._status, self._listener.send)
        self._counters = Counter()
        self._lengths = {}
        self._streams = {}  # by attempt: its router, and the index of its next token
        self._is_stepping = False

    def close(self):
        self._listener.close()

    def _receive(self, peer, message, _):
        self._publisher.receive(peer, message)
        self._publisher.publish_soon()
        match message:
            case protocol.Prefill() | protocol.LocalPrefill():
                self._listener.send(peer, protocol.Admitted(message.attempt, 0))
                if self._role is Role.PREFILL and message.kv:
                    self._listener.send(peer, protocol.Handoff(message.attempt, b""))
                self._listener.send(peer, protocol.Tokens([self._token(message.attempt, 0)]))
                self._counters["steps"] += 1
                if self._role is Role.DECODE:
                    self._lengths[message.attempt] = message.sampling.max_tokens
                    self._start(peer, message.attempt)
            case protocol.Decode():
                self._lengths[message.attempt] = message.sampling.max_tokens
            case protocol.Start():
                self._start(peer, message.attempt)
            case protocol.Cancel():
                self._lengths.pop(message.attempt, None)
                self._streams.pop(message.attempt, None)

    def _peer_lost(self, peer):
        self._publisher.peer_lost(peer)

    def _start(self, peer, attempt):
        self._streams[attempt] = peer, 1
        if not self._is_stepping:
            self._is_stepping, self._due_s = True, asyncio.get_running_loop().time()
            self._plan_step()

    def _plan_step(self):
        self._due_s += self.step_s
        asyncio.get_running_loop().call_at(self._due_s, self._step)

    def _step(self):
        by_router = {}
        for attempt, (peer, index) in list(self._streams.items()):
            by_router.setdefault(peer, []).append(self._token(attempt, index))
            self._streams[attempt] = peer, index + 1
            if index + 1 == self._lengths[attempt]:
                del self._streams[attempt]
        for peer, tokens in by_router.items():
            self._listener.send(peer, protocol.Tokens(tokens))
        self._counters["steps"] += 1
        self._publisher.publish_soon()
        self._is_stepping = bool(self._streams)
        if self._is_stepping:
            self._plan_step()

    def _token(self, attempt, index):
        return attempt, index, self._vocabulary[int(random.random() * len(self._vocabulary))], None

    def _status(self):
        name = f"{self._role}-{self.address.port}"
        return protocol.Status(
            *(name, self._role, os.getpid(), "ready", "torch", "tcp", None, [], []),
            device=name,
            models=[self._model],
            load=protocol.Load(running=len(self._streams)),
            counters=dict(self._counters),
            stats=protocol.SchedulerStats(_PROFILE, [0, len(self._streams), 0], 256, 1 << 20, 0.002, _PROFILE),
        )
