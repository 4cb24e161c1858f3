"""The body of `GET /v1/fleet`, and the reply to `DescribeFleet`."""

from pydantic import BaseModel


class ModelDescription(BaseModel):
    name: str
    revision: str
    state: str
    current: bool
    error: str | None
    transcribes: bool = False
    readiness_error: str | None = None
    """Why a model that is being served cannot take a request now."""


class RegistryEntry(BaseModel):
    name: str
    revisions: list[str]
    default: str


class NodeModel(BaseModel):
    name: str
    revision: str
    variant: str
    kv_format: str | None


class NodeDescription(BaseModel):
    id: str
    role: str
    duty: str | None = None
    pinned: bool = False
    version: str = ""
    phase: str | None = None
    address: str
    host: str | None
    pid: int
    state: str
    models: list[NodeModel]
    engine: str | None
    device: str | None
    kernels: str | None
    fallbacks: list[str]
    workarounds: list[str] = []
    transports: list[str]
    counters: dict[str, int]
    longest_step_s: float | None
    running: int
    waiting: int
    rooms: int
    kv_blocks_used: int
    kv_blocks_cached: int
    kv_blocks_total: int
    embedding_pages_used: int
    embedding_pages_cached: int


class LayoutDescription(BaseModel):
    model: str
    revision: str
    layout: str
    reason: str | None
    """Why the fleet last changed it."""
    changed_at: float | None


class UnreachableNode(BaseModel):
    address: str
    reason: str


class FleetDescription(BaseModel):
    version: str = ""
    models: list[ModelDescription]
    registry: list[RegistryEntry]
    registry_error: str | None = None
    nodes: list[NodeDescription]
    warnings: list[str] = []
    unreachable: list[UnreachableNode] = []
    layouts: list[LayoutDescription] = []
