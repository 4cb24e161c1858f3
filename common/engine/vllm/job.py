"""What a node and its vLLM engine tell each other. This module does not import vLLM."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from common.rpc.protocol import Generation
from common.rpc.rooms import Ticket
from common.scheduling.prefix import MediaSpan
from common.scheduling.sampling_params import Logprobs
from common.scheduling.tenant import Priority

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Remote(msgspec.Struct):
    """Where the KV lies, in the words of vLLM's NixlConnector. That takes them on trust, and a wrong one ends it."""

    remote_block_ids: list[Annotated[list[_Count], msgspec.Meta(min_length=1)]]
    remote_engine_id: Annotated[str, msgspec.Meta(min_length=1)]
    remote_request_id: Annotated[str, msgspec.Meta(pattern=r"^[0-9]+$")]
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    remote_num_tokens: _Count
    tp_size: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    dcp_size: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    pp_size: Literal[1]
    transfer_mode: Literal["pull"]

    def as_parameters(self, host: str) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"remote_host": host, "do_remote_prefill": True}


class Handoff(msgspec.Struct):
    """The ticket from prefill to decode."""

    room: Ticket
    connector: Remote

    def check(self, tokens: int, block_sizes: list[int | None]) -> None:
        """`block_sizes` has one for each group of layers, or None where only a window of the KV is kept."""
        groups = self.connector.remote_block_ids
        is_whole = (
            not size or len(group) == -(-tokens // size) for group, size in zip(groups, block_sizes, strict=False)
        )
        if self.connector.remote_num_tokens != tokens or len(groups) != len(block_sizes) or not all(is_whole):
            raise ValueError(f"the KV ticket is not for a prompt of {tokens} tokens")


@dataclass
class Job:
    work: Generation
    token_ids: list[int]
    max_tokens: int
    media_spans: list[MediaSpan]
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
    accepted: dict[int, int] = field(default_factory=dict)
    """Prompts that a decode node will compute itself, with their cached tokens."""
    declined: list[int] = field(default_factory=list)
    evicted: list[int] = field(default_factory=list)
    """They must make room for an Interactive request, and stay until they are removed."""
    received: list[int] = field(default_factory=list)
    """Their KV has been read, and waits for `confirm`."""
    stalled: dict[int, int] = field(default_factory=dict)
    """For each that lacks embeddings, how many of its tokens have KV."""
    cached_tokens: dict[int, int] = field(default_factory=dict)
    tokens_computed: int = 0
    scheduled: dict[int, int] = field(default_factory=dict)
    """Each request's part of them."""
    priority: Priority = Priority.BACKGROUND
    """The highest that was computed."""
    must_poll: bool = False
    """Whether vLLM is waiting for something that only another step will notice."""
    blocks_used: int = 0
