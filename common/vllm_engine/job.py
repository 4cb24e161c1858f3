"""What a node and its vLLM engine tell each other. This module does not import vLLM."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from common.engine.sampling_params import Logprobs
from common.node.protocol import Generation
from common.scheduling.claim import Priority
from common.transfer.messages import Ticket


class Place(msgspec.Struct, frozen=True, array_like=True):
    """A piece in a prompt. vLLM's prefix cache trusts `key`, so it covers the content and the positions."""

    key: str
    start: int
    stop: int


class Handoff(msgspec.Struct):
    """The ticket from prefill to decode. With bare token ids, decode's cache would take one image for another."""

    room: Ticket
    places: list[Place]
    connector: dict[str, Any]


@dataclass
class Job:
    work: Generation
    token_ids: list[int]
    max_tokens: int
    places: list[Place]
    mrope_positions: NDArray[np.int64] | None
    connector: dict[str, Any] | None
    """For vLLM's NixlConnector."""


@dataclass
class Report:
    """What happened in a step. Requests are named by their attempt."""

    tokens: dict[int, list[tuple[int, Logprobs | None]]] = field(default_factory=dict)
    finished: dict[int, dict[str, Any] | None] = field(default_factory=dict)
    """With what the connector of a decode node needs to read the KV."""
    failed: list[int] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)
    evicted: list[int] = field(default_factory=list)
    """They must make room for an Interactive request, and stay until they are removed."""
    received: list[int] = field(default_factory=list)
    """Their KV has been read, and waits for `confirm`."""
    stalled: dict[int, int] = field(default_factory=dict)
    """For each that lacks embeddings, how many of its tokens have KV."""
    cached_tokens: dict[int, int] = field(default_factory=dict)
    tokens_computed: int = 0
    priority: Priority = Priority.BACKGROUND
    """The highest that was computed."""
    must_poll: bool = False
    """Whether vLLM is waiting for something that only another step will notice."""
    blocks_used: int = 0
