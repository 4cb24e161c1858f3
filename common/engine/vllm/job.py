"""What the engine and vLLM's core tell each other. This module does not import vLLM."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from common.engine.interface import Report, Request
from common.scheduling.duty import Duty
from common.scheduling.prefix import MediaSpan
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import DEFAULT_TENANT, Tenant

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

Rows = tuple[list[int], slice]
"""The pages of an embedding, and those of its rows that fill one run of the prompt."""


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

    @classmethod
    def read(cls, location: bytes, tokens: int, block_sizes: list[int | None]) -> Self:
        """`block_sizes` has one for each group of layers, or None where only a window or a state is kept."""
        try:
            remote = msgspec.msgpack.decode(location, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"the KV's location is not from a vllm engine: {error}") from error
        groups = remote.remote_block_ids
        is_whole = (
            not size or len(group) == -(-tokens // size) for group, size in zip(groups, block_sizes, strict=False)
        )
        if remote.remote_num_tokens != tokens or len(groups) != len(block_sizes) or not all(is_whole):
            raise ValueError(f"the KV's location is not for a prompt of {tokens} tokens")
        return remote

    def as_parameters(self, host: str) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"remote_host": host, "do_remote_prefill": True}


@dataclass(frozen=True)
class Job:
    """A request as vLLM gets it. The compute thread reads this, while the event loop changes the sequence."""

    attempt: int
    duty: Duty
    token_ids: list[int]
    prompt_tokens: int
    max_tokens: int
    sampling: SamplingParams
    tenant: Tenant = DEFAULT_TENANT
    cost: int = 0
    arrival_ns: int = 0
    media_spans: list[MediaSpan] = field(default_factory=list)
    mrope_positions: NDArray[np.int64] | None = None
    takes_embeddings: bool = False
    least_cached_tokens: int | None = None
    connector: dict[str, Any] | None = None
    """For vLLM's NixlConnector."""
    salt: bytes = b""
    adapter_digest: str = ""
    adapter_id: int = 0
    """vLLM's number for it, or 0 for the base model."""

    @classmethod
    def of(cls, request: Request, connector: dict[str, Any] | None, adapter_id: int) -> Self:
        sequence, positions = request.sequence, request.mrope_positions
        if positions is None and request.media_spans:  # these are true only after the media
            positions = np.tile(np.arange(len(sequence.tokens)) + request.position_delta, (3, 1))
        return cls(
            attempt=sequence.attempt,
            duty=sequence.duty,
            token_ids=list(sequence.tokens),
            prompt_tokens=request.work.prompt_tokens,
            max_tokens=sequence.final_length - len(sequence.tokens),
            sampling=request.work.sampling,
            tenant=sequence.tenant,
            cost=sequence.cost,
            arrival_ns=sequence.arrival_ns,
            media_spans=request.media_spans,
            mrope_positions=positions,
            takes_embeddings=bool(sequence.pieces),
            least_cached_tokens=request.least_cached_tokens,
            connector=connector,
            salt=request.work.salt,
            adapter_digest=request.work.adapter.digest if request.work.adapter else "",
            adapter_id=adapter_id,
        )


@dataclass
class CoreReport:
    """What happened in a step. Requests are named by their attempt."""

    report: Report = field(default_factory=Report)
    """What the node can be told as it is."""
    remotes: dict[int, Remote] = field(default_factory=dict)
    """Of finished prompts whose KV another node is to read."""
    failed: set[int] = field(default_factory=set)
    received: set[int] = field(default_factory=set)
    """Their KV has been read, and waits for `confirm`."""
    computed: dict[int, int] = field(default_factory=dict)
    """For each prompt in the step, how many of its tokens now have KV."""
    stalled: dict[int, int] = field(default_factory=dict)
    """The same for each that lacks embeddings."""
    parked: set[int] = field(default_factory=set)
    """All that can do nothing until an embedding arrives."""
    must_poll: bool = False
    """Whether vLLM is waiting for something that only another step will notice."""
    blocks_used: int = 0
