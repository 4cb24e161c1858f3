"""Works out the processes of a local cluster: their ports, and their shares of cores and memory."""

from dataclasses import dataclass, replace
from typing import Any

from common.config.checkpoint import Checkpoint
from common.config.registry import read_registry
from common.config.resources import usable_cores, usable_memory_bytes
from common.config.settings import INT8, INT8_NEEDS_CPU, Dtype, Settings, as_text
from common.errors import StartupError
from common.rpc.address import Address, reserve_port
from common.rpc.protocol import Role
from common.scheduling.duty import DutyChoice
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from triptych.flag_names import flag
from triptych.gpus import find_gpus
from triptych.memory_plan import MemoryPlan, plan_memory
from triptych.memory_report import check_plan, describe_plan
from triptych.settings import DeviceSettings, UpSettings, WorkerSettings

_LOOPBACK = "127.0.0.1"
_KV_MEMORY_SHARE = 0.25
_LEAST_STEP_TIMEOUT_S = 2
_ROLES: dict[Role, type[Settings]] = {
    Role.ENCODE: EncodeSettings,
    Role.PREFILL: PrefillSettings,
    Role.DECODE: DecodeSettings,
    Role.WORKER: WorkerSettings,
}


@dataclass(frozen=True)
class Child:
    name: str
    arguments: list[str]


def plan_gpus(
    settings: UpSettings, checkpoint: Checkpoint | None, most: int | None = None
) -> tuple[MemoryPlan, str] | None:
    """The plan for the first `most` GPUs and its description, or None on a CPU. It needs no weights."""
    encoders = _node_counts(settings, checkpoint)[Role.ENCODE]
    gpus = find_gpus(settings.device, settings.tensor_parallel_size)[:most]
    if not gpus:
        return None
    if settings.quantization == INT8:
        raise StartupError(INT8_NEEDS_CPU)
    has_bfloat16, model = max(gpus, key=lambda gpu: gpu.free_bytes).has_bfloat16, None
    if settings.dtype is Dtype.AUTO:  # nodes whose dtypes differ are never paired
        gpus = [gpu for gpu in gpus if gpu.has_bfloat16 == has_bfloat16]
    if checkpoint:
        from common.device.compute import gpu_dtype
        from triptych.measure import measure_footprint

        model = measure_footprint(checkpoint, gpu_dtype(settings.dtype, checkpoint, has_bfloat16), settings.engine)
        model = model and replace(model, context=settings.context_within(model.context))
    plan = plan_memory(model, gpus, settings, encoders)
    check_plan(plan, model, gpus, settings, encoders)
    return plan, describe_plan(plan, model)


def plan_cluster(settings: UpSettings, checkpoint: Checkpoint | None, memory: MemoryPlan | None = None) -> list[Child]:
    """`checkpoint` is that of `--model`, unless the registry's models take its place."""
    counts = _node_counts(settings, checkpoint)
    on_gpus = {role: [node for node in memory.nodes if node.role is role] for role in _ROLES} if memory else None
    if on_gpus:
        counts = {role: len(nodes) for role, nodes in on_gpus.items()}
    # The model is pinned so that a restarted node cannot pick up another. The keys stay out of `ps`.
    shared = dict(settings) | dict.fromkeys(("api_key", "admin_key", "cluster_secret", "kv_port", "allow_insecure"))
    shared |= {"revision": checkpoint.id.revision} if checkpoint else {"model": ""}
    if "step_timeout_s" not in settings.model_fields_set:  # so that a hung node's requests move on before they time out
        shared["step_timeout_s"] = max(_LEAST_STEP_TIMEOUT_S, settings.stall_timeout_s / 2)
    if settings.kv_cache_size is None and not on_gpus:
        kv_nodes = sum(settings.language_nodes.values()) * settings.tensor_parallel_size
        shared["kv_cache_size"] = int(usable_memory_bytes() * _KV_MEMORY_SHARE / kv_nodes)
    ports = [reserve_port(_LOOPBACK) for _ in range(sum(counts.values()))]
    nodes = [str(Address(_LOOPBACK, port)) for port in ports]
    children = [Child("router", ["router", *_flags(RouterSettings, shared | {"node": nodes})])]
    for role, kind in _ROLES.items():
        for index in range(counts[role]):
            # Each role has all cores, because it may be the only one with work.
            threads = settings.threads or max(1, usable_cores() // counts[role])
            own = {"host": _LOOPBACK, "port": ports.pop(), "threads": threads}
            own["metrics_port"] = None  # the router passes the nodes' metrics on
            if on_gpus:
                node = on_gpus[role][index]
                own |= {"device": f"cuda:{node.gpus[0].index}", **node.flags}
            children.append(Child(f"{role}-{index + 1}", [role, *_flags(kind, shared | own)]))
    return children


def plan_device(settings: DeviceSettings, checkpoint: Checkpoint | None, memory: MemoryPlan | None) -> list[Child]:
    """A worker, and an encoder unless none can ever be needed."""
    shared = dict(settings) | {"cluster_secret": None}
    shared |= {"revision": checkpoint.id.revision} if checkpoint else {"model": ""}
    roles: dict[Role, dict[str, Any]] = {Role.WORKER: {}}
    if settings.registry or (checkpoint and checkpoint.has_tower):
        metrics_port = settings.metrics_port and settings.metrics_port + 1
        roles[Role.ENCODE] = {"port": settings.encode_port, "metrics_port": metrics_port}
    for node in memory.nodes if memory else ():
        roles[node.role] |= {"device": f"cuda:{node.gpus[0].index}", **node.flags}
    return [Child(role, [role, *_flags(_ROLES[role], shared | own)]) for role, own in roles.items()]


def _node_counts(settings: UpSettings, checkpoint: Checkpoint | None) -> dict[Role, int]:
    has_tower = bool(checkpoint and checkpoint.has_tower)
    if has_tower and settings.encode == 0:
        raise StartupError(f"{settings.model} has a tower for media, so --encode must be at least 1")
    counts = {
        Role.ENCODE: settings.encode if has_tower or read_registry(settings.registry) else 0,
        **settings.language_nodes,
    }
    if not counts[Role.WORKER] and not (counts[Role.PREFILL] and counts[Role.DECODE]):
        raise StartupError("without --workers, --prefill and --decode must each be at least 1")
    if settings.duty is not DutyChoice.AUTO and not settings.workers:
        raise StartupError("--duty needs --workers")
    return counts


def _flags(kind: type[Settings], values: dict[str, Any]) -> list[str]:
    return [
        flag(name) if value is True else f"{flag(name)}={as_text(value)}"
        for name, field in kind.model_fields.items()
        if values[name] is not None and (values[name] != field.default or name == "model")
        for value in (values[name] if isinstance(values[name], list) else [values[name]])
    ]
