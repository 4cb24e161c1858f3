"""Control messages between a router and its nodes.

Frame 0 is one of these. A wire message that belongs to it follows, unchanged, in the later frames.
"""

from enum import StrEnum
from typing import Annotated

import msgspec

from common.identity import Adapter, ModelId
from common.rpc.desired_models import ModelEntry
from common.rpc.rooms import Ack, Ask, Confirm, Fail, Part, Ticket, Transport, Unreadable
from common.scheduling.cores import Demand
from common.scheduling.duty import Duty, DutyChoice
from common.scheduling.prefix import MediaSpan, check_layout
from common.scheduling.sampling_params import Logprobs, SamplingParams
from common.scheduling.step_cost import StepCost
from common.scheduling.step_profile import StepProfile
from common.scheduling.tenant import DEFAULT_TENANT, Tenant
from common.scheduling.traffic import Recent, Traffic
from common.telemetry.families import MetricFamily
from common.wire import WireError

HEARTBEAT_S = 0.5
STATUS_DELAY_S = 0.04
DRAINING = "draining"
PREEMPTED, NOT_NEEDED = "its request was preempted", "the prefix cache has made it unnecessary"
"""As the reason for which a room fails, these tell the peer that nothing is wrong."""
NO_ADAPTERS = "LoRA adapters need nodes with --engine vllm --enable-lora"
REQUEST_ID = r"[A-Za-z0-9_.:-]{1,160}"


class Stage(StrEnum):
    """What has to be done for a request."""

    ENCODE = "encode"
    PREFILL = "prefill"
    DECODE = "decode"


class Role(StrEnum):
    """The command that a node was started with."""

    ENCODE = "encode"
    PREFILL = "prefill"
    DECODE = "decode"
    WORKER = "worker"

    def can_do(self, stage: Stage) -> bool:
        return stage is not Stage.ENCODE if self is Role.WORKER else self.value == stage.value


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Hello(_Message):
    """Opens a session. All that a peer starts on a node ends with its session."""

    watch: bool
    """Whether to send `Status` now and on every change."""


class Subscribe(_Message):
    """To a node: send `Status` now, and from then on for its figures alone at most this often."""

    period_s: Annotated[float, msgspec.Meta(ge=0)]


class Ping(_Message):
    pass


class Reset(_Message):
    """The node has no session for this connection, and holds nothing for it."""

    reason: str


class HostedModel(msgspec.Struct, frozen=True):
    id: ModelId
    variant: str
    """The dtype and a digest of the weights. Nodes work together only when theirs are equal."""
    max_tokens: int | None = None
    """The longest sequence that fits the context and this node's pool."""
    kv_format: str | None = None
    """What else an engine's KV depends on. Prefill hands over only to a decode node with the same."""
    hands_over_kv: bool = True
    """If not, each request stays on the worker that computes its prompt."""
    takes_adapters: bool = False


class Load(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    rooms: int = 0
    kv_blocks_used: int = 0
    kv_blocks_cached: int = 0
    kv_blocks_total: int = 0
    embedding_pages_used: int = 0
    embedding_pages_cached: int = 0


class SchedulerStats(msgspec.Struct):
    """What a router predicts a finish from."""

    profile: StepProfile = []
    """Of an encoder's steps by their rows, or of steps that only stream by their sequences."""
    backlog: list[int] = []
    """By priority: rows to encode, or sequences to decode."""
    streams: int = 0
    """Of those sequences, the ones that have had a token and are not background work."""
    max_batch: int = 0
    kv_tokens: int = 0
    """What the KV pool holds."""
    handoff_s: float = 0
    """What a consumer has lately needed after a room's last part."""
    prompt_profile: StepProfile = []
    """Of steps with prompt tokens, by all their tokens."""
    prompt_backlog: list[int] = []
    """By priority, the prompt tokens that wait only for this node: not cached, and not behind a missing embedding."""
    cost: StepCost = StepCost()
    prompt_cost: StepCost = StepCost()
    """Of the same steps as the two profiles."""


class Assignment(msgspec.Struct, frozen=True):
    duty: Duty | None = None
    """Of a worker, or of an encoder that stands by. It is advice for placement: a node does whatever it is sent."""
    is_pinned: bool = False
    """Whether the operator has chosen it."""
    reason: str = ""
    changed_ns: int = 0

    @classmethod
    def of(cls, choice: DutyChoice, reason: str = "", changed_ns: int = 0) -> "Assignment":
        is_pinned = choice is not DutyChoice.AUTO
        return cls(Duty(choice) if is_pinned else Duty.BOTH, is_pinned, reason, changed_ns)

    def follows(self, choice: DutyChoice) -> bool:
        return choice == (self.duty if self.is_pinned else DutyChoice.AUTO)


class ModelProcessStatus(msgspec.Struct, frozen=True):
    """A process that a node runs for a further model. It is a node of the same role, on the same host."""

    model: ModelId
    version: int
    """Of the entry that it was started for."""
    port: int
    error: str | None
    """Why it has ended, until it is started again."""


class Status(_Message):
    id: str
    """New at every start, so that a node on the same address is never taken for its former self."""
    role: Role
    pid: int
    state: str
    engine: str | None
    transport: Transport
    memory_domain: str | None
    desired: list[ModelEntry]
    children: list[ModelProcessStatus]
    device: str | None = None
    kernels: str | None = None
    fallbacks: list[str] = []
    models: list[HostedModel] = []
    transports: list[Transport] = []
    load: Load = msgspec.field(default_factory=Load)
    counters: dict[str, int] = {}
    stats: SchedulerStats = msgspec.field(default_factory=SchedulerStats)
    has_metrics_port: bool = False
    assignment: Assignment = Assignment()
    workarounds: list[str] = []
    """Faults of dependencies that this node has patched. Unlike a fallback, one needs no attention."""
    affinity: str = ""
    """The cores that it runs on, if its device is the CPU."""
    release: str = ""
    phase: str = ""
    """What it is doing while it loads."""

    @property
    def duty(self) -> Duty | None:
        return self.assignment.duty

    @property
    def offering(self) -> object:
        return self.state, self.phase, self.models, self.desired, self.children, self.assignment


class Inspect(_Message):
    """To a node, which answers with an `Inspection`."""


class Inspection(_Message):
    state: str
    labels: dict[str, str]
    families: list[MetricFamily]


class Models(_Message):
    """To a node: the desired state as this router knows it."""

    desired: list[ModelEntry]
    held: list[ModelId]
    """Those that the router may still send work for. A model is unloaded only once no router holds it."""


class Neighbours(_Message):
    """To a node that shares its device: the demands of the others that are busy."""

    busy: list[Demand]


class Busy(_Message):
    """From a node that has had `Neighbours`, whenever its own demand changes. None when it is idle."""

    demand: Demand | None


class Assign(_Message):
    """To a node. Only the operator changes a duty that is pinned."""

    assignment: Assignment
    by_operator: bool


class Offered(_Message):
    """To a language node: the traffic that this router gets for its model."""

    present: Traffic
    """Since it last shifted."""
    recent: Recent


class OfferedInAll(Offered):
    """The answer: the sum over all routers."""

    is_leader: bool
    """Whether this router is the one to assign duties."""


class AttemptMessage(_Message):
    attempt: int


class _Queued(AttemptMessage, kw_only=True):
    tenant: Tenant = DEFAULT_TENANT
    is_resumed: bool = False
    """An earlier attempt had its place, so this one is neither refused by a full queue nor charged again."""
    request_id: Annotated[str, msgspec.Meta(pattern=rf"^({REQUEST_ID})?\Z")] = ""
    has_deadline: bool = False
    is_traced: bool = False
    """Whether to send `Timed`."""
    salt: Annotated[bytes, msgspec.Meta(max_length=32)] = b""
    """Part of every cache key, so that only work with the same salt shares what is cached."""
    adapter: Adapter | None = None


class Work(_Queued):
    model: ModelId


class LoadAdapter(Work):
    """To a language node: load `adapter` now, and not only for the first request that names it."""


class AdapterLoaded(AttemptMessage):
    pass


class Generation(Work):
    token_ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]
    """The prompt, then the output of earlier attempts."""
    prompt_tokens: Annotated[int, msgspec.Meta(ge=1)]
    sampling: SamplingParams
    arrival_ns: int
    """When the request, not this attempt, reached its router. Older requests go first."""

    @property
    def may_be_refused(self) -> bool:
        """For a full queue."""
        return not self.is_resumed

    def check(self, vocabulary: int, max_tokens: int) -> None:
        """Refuse on arrival what would otherwise fail a whole batch."""
        if max(max(self.token_ids), self.sampling.largest_token) >= vocabulary:
            raise ValueError(f"a token id is outside the vocabulary of {vocabulary}")
        total = self.prompt_tokens + self.sampling.max_tokens
        if total > max_tokens:
            raise ValueError(f"{total} tokens do not fit the {max_tokens} that this node can hold")
        if not self.prompt_tokens <= len(self.token_ids) < total:
            raise ValueError("the attempt has no token left to generate")


class Prefill(Generation):
    """To prefill, followed by `MultimodalInputs` with an `encode_handshake` on each item."""

    piece_keys: list[bytes]
    kv: Ticket | None
    """Where to offer the KV. None if no other node decodes: a worker then gives the whole answer."""


class Need(AttemptMessage):
    """From prefill: have these pieces encoded. It may ask for more later, but for none twice."""

    pieces: list[int]
    consumers: int = 1
    """How many ranks will come to each room."""


class Admitted(AttemptMessage):
    """From the node that computes the prompt, before the first token: it has begun on it."""

    cached_tokens: int


class Handoff(AttemptMessage):
    """From prefill, once it has all embeddings and before the first token: another node can now ask for the KV."""

    kv_location: bytes
    """For that node's engine. The router does not read it."""


class Offer(Work):
    """To encode: put this piece's embedding in the room."""

    key: bytes
    rows: Annotated[int, msgspec.Meta(ge=1)]
    room: int
    consumers: Annotated[int, msgspec.Meta(ge=1)] = 1


class Miss(AttemptMessage):
    """From encode: send the features for this room now."""

    room: int


class Features(AttemptMessage):
    """To encode, followed by an `EncodeRequest` with one item."""


class Decoding(Generation):
    media_spans: list[MediaSpan]
    position_delta: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
    """How far the rotary position of a token after the media lies from its index. M-RoPE makes them differ."""

    def check(self, vocabulary: int, max_tokens: int) -> None:
        super().check(vocabulary, max_tokens)
        check_layout(self.media_spans, self.prompt_tokens)


class Decode(Decoding):
    """To decode: reserve blocks, and pull the KV that the cache lacks."""

    kv: Ticket
    """The router's own, as in `Prefill`, so that no node can send another to an address of its choice."""
    kv_location: bytes


class LocalPrefill(Decoding):
    """To decode: prefill this yourself, if you can begin at once and your cache has its media."""

    least_cached_tokens: int
    """The cache must have this many too, or the work is not worth doing here."""

    @property
    def may_be_refused(self) -> bool:
        return False  # it never waits


class Declined(AttemptMessage):
    """From decode: give it to a prefill node. Nothing is held for it here."""


class Start(AttemptMessage):
    """To decode: the token that prefill sampled. It passes the router so that no later one overtakes it."""

    token: Annotated[int, msgspec.Meta(ge=0)]


Emitted = tuple[int, int, int, Logprobs | None]
"""Attempt, index in the request's output, token id, and what was asked to be told with it."""


class Tokens(_Message):
    tokens: list[Emitted]


class Timed(AttemptMessage):
    """From any node: a span of the request's trace. The times are on the node's monotonic clock."""

    name: str
    start_s: float
    end_s: float
    sent_s: float
    facts: dict[str, int | str]


class Preempted(AttemptMessage):
    """From any node: other work needed the attempt's memory, so cancel it and resume the request."""


class FailureKind(StrEnum):
    INVALID = "invalid"
    TOO_LARGE = "too_large"
    OVERLOADED = "overloaded"
    TRANSFER = "transfer"
    STEP = "step"
    """Its step failed, also without the rest of the batch. The node may be the cause."""
    INTERNAL = "internal"


class Failed(AttemptMessage):
    kind: FailureKind
    reason: str
    room: int | None = None
    """From prefill: the room of the embedding that did not arrive."""


class Cancel(AttemptMessage):
    """To every node of an attempt when it ends, however it ends."""


Message = (
    (Hello | Subscribe | Ping | Reset | Status | Models | Neighbours | Busy | Inspect | Inspection | Timed)
    | (Prefill | Need | Admitted | Offer | Miss | Features | Decode | Start | Tokens | Preempted | Failed | Cancel)
    | (Handoff | LocalPrefill | Declined | LoadAdapter | AdapterLoaded | Assign | Offered | OfferedInAll)
    | (Ask | Part | Unreadable | Ack | Confirm | Fail)
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def read_message(frame: memoryview) -> Message:
    try:
        return _decoder.decode(frame)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise WireError(f"malformed message: {error}") from error
