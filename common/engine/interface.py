"""All that a language node knows of its engine, and an engine of its node.

An engine decides what runs and owns the memory. It sends no message: it reports to its node, which speaks the
protocol. Every method belongs to the event loop, and all but `step` return at once, also during a step.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.config.settings import GPU_CHUNK_TOKENS, KvSettings
from common.device.compute import Compute
from common.device.sizing import Pools
from common.identity import Adapter
from common.models.weights import Weights
from common.rpc.protocol import FailureKind, Generation, Load
from common.rpc.rooms import Ticket
from common.scheduling.duty import Duty
from common.scheduling.prefix import MediaSpan
from common.scheduling.sampling_params import Logprobs
from common.scheduling.sequence import Piece, Sequence
from common.scheduling.step_profile import StepProfiler
from common.transfer.inbox import Destination, Inbox, OnClosed
from common.transfer.pages import Pages
from common.transfer.transports import Transports

T = TypeVar("T")


@dataclass(frozen=True)
class EngineConfig:
    settings: KvSettings
    duty: Duty
    """What the engine must be able to do. One that only decodes still computes short text."""
    chunk_tokens: int | None = None
    embedding_cache_size: int | None = None
    max_batch: int = 0

    def chunk_tokens_on(self, compute: Compute) -> int:
        return self.chunk_tokens or (256 if compute.device.type == "cpu" else GPU_CHUNK_TOKENS)

    def pools(self, checkpoint: Checkpoint, compute: Compute) -> Pools:
        width = checkpoint.embedding_width if checkpoint.has_tower and self.duty.prefills else 0
        return Pools(width * compute.dtype.itemsize, self.embedding_cache_size, compute.device.type == "cuda")


@dataclass(eq=False)
class Request:
    """A sequence, with what it takes to compute it."""

    work: Generation
    sequence: Sequence
    media_spans: list[MediaSpan]
    position_delta: int = 0
    """How far the rotary position of a token after the media lies from its index."""
    mrope_positions: NDArray[np.int64] | None = None
    """Of the tokens that it came with, if this node may have to compute its media."""
    kv_room: Ticket | None = None
    """Where its KV goes if this node only prefills it, or comes from if this node only decodes it."""
    kv_location: bytes = b""
    """From the other node's `KvOffer`."""
    least_cached_tokens: int | None = None
    """If set, decline the request unless it can begin at once, with so many tokens from the cache."""

    @classmethod
    def of(cls, work: Generation, duty: Duty, media_spans: list[MediaSpan]) -> "Request":
        tokens = list(work.token_ids)
        final_length = work.prompt_tokens + work.sampling.max_tokens if duty.decodes else len(tokens) + 1
        sequence = Sequence(work.attempt, duty, tokens, final_length, work.tenant, work.arrival_ns, work.is_resumed)
        return cls(work, sequence, media_spans)


@dataclass(frozen=True)
class StepLimits:
    prefill_budget: int
    """The prompt tokens that a step may have beside streams."""
    threads: int = 1
    """Its share of the cores."""


@dataclass
class Step:
    """What a step computed."""

    started_s: float = 0
    streams: list[int] = field(default_factory=list)
    prompts: dict[int, int] = field(default_factory=dict)
    """The tokens of each."""

    @property
    def tokens(self) -> int:
        return len(self.streams) + sum(self.prompts.values())


@dataclass(frozen=True)
class KvOffer:
    """More of a prompt's KV is ready for the node that decodes."""

    blocks: list[int]
    """Pages of `Engine.kv`."""
    is_last: bool
    location: bytes = b""
    size_bytes: int = 0
    """Like `location`, from an engine that moves its KV itself."""


@dataclass
class Report:
    """News of requests, by their attempt. The node passes over those that it has removed."""

    step: Step | None = None
    admitted: dict[int, int] = field(default_factory=dict)
    """The engine has begun on them. Each comes once, before its first token, with the tokens that the cache had."""
    declined: list[int] = field(default_factory=list)
    needed: dict[int, list[int]] = field(default_factory=dict)
    """Pieces, by their index, for which there is room. Each comes once."""
    kv_offers: dict[int, KvOffer] = field(default_factory=dict)
    kv_read: list[int] = field(default_factory=list)
    """From an engine that moves its KV itself: the copy is complete, and waits for `confirm`."""
    tokens: list[tuple[int, int, Logprobs | None]] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)
    """The node removes these at once, like those that failed."""
    failed: dict[int, tuple[FailureKind, str]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """To add to the node's counters."""


class EngineHost(Protocol):
    transports: Transports
    inbox: Inbox
    salt: bytes

    def report(self, report: Report) -> None:
        """This may call `Engine.remove` before it returns."""

    def changed(self) -> None:
        """Ask for a `step`."""

    async def on_compute_thread(self, work: Callable[[], T]) -> T: ...


class Engine(ABC):
    """The attributes are known once `start` has returned."""

    vocabulary: int
    max_tokens: int
    """The longest sequence that fits the context and the pool."""
    kv_tokens: int
    kv_token_bytes: float
    """On all ranks together."""
    embedding_pages: int
    kv: Pages | None = None
    """None if the engine moves its KV itself, so that a room only confirms the copy."""
    kv_format: str | None = None
    """What its KV depends on besides the weights and the dtype."""
    hands_over_kv = True
    """If not, only a worker can run the model."""
    takes_adapters = False
    ranks = 1
    """How many processes take each embedding."""

    def __init__(self, config: EngineConfig, host: EngineHost) -> None:
        self.config = config
        self.host = host

    def check(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Raises StartupError for a model that it cannot run, before the weights are fetched."""

    @abstractmethod
    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        """Runs on the compute thread."""

    @abstractmethod
    def open_transports(self, compute: Compute) -> Transports: ...

    @abstractmethod
    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None: ...

    @abstractmethod
    def calibrate(self, profiler: StepProfiler, prompt_profiler: StepProfiler) -> None:
        """Time some steps without and with prompt tokens. Runs on the compute thread."""

    @abstractmethod
    def add(self, request: Request) -> None:
        """Raises ValueError for a request that this engine cannot run."""

    def load_adapter(self, adapter: Adapter) -> "asyncio.Future[str | None]":
        """For an engine that `takes_adapters`. The result is why it could not. `add` does this too."""
        raise NotImplementedError

    @abstractmethod
    def pull_embedding(self, request: Request, piece: Piece, ticket: Ticket, on_closed: OnClosed) -> None:
        """Fetch a piece that was reported as needed, and go on with it. Raises ValueError as `Inbox.pull` does."""

    @abstractmethod
    def leave_embedding(self, ticket: Ticket, reason: str) -> None:
        """Stop fetching it, if that has not ended."""

    @abstractmethod
    def kv_destination(self, request: Request, on_closed: OnClosed) -> Destination:
        """Where the KV of an admitted request goes. The blocks are kept until the destination has settled."""

    @abstractmethod
    def confirm(self, request: Request) -> None:
        """Its KV is good. Until now that was neither used nor cached."""

    @abstractmethod
    def remove(self, request: Request) -> None:
        """Give up all that it holds, in whatever state it is."""

    @abstractmethod
    async def step(self, limits: StepLimits) -> bool:
        """Plan, run and report one step. False if there is nothing to do until something changes.

        An exception means that the engine's state is unknown, and ends the node.
        """

    @abstractmethod
    def active(self) -> Iterable[Sequence]:
        """At least the most urgent of the sequences that could be computed now."""

    @abstractmethod
    def load(self) -> Load:
        """The figures of its pools."""
