"""Works out the processes of a local cluster: their ports, and their shares of cores and memory."""

from dataclasses import dataclass
from typing import Any

from common.config.checkpoint import Checkpoint
from common.config.registry import read_registry
from common.config.resources import usable_cores, usable_memory_bytes
from common.config.settings import Settings
from common.errors import StartupError
from common.rpc.address import Address, reserve_port
from common.rpc.protocol import Role
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from triptych.gpus import assign_gpus, usable_gpus
from triptych.options import flag
from triptych.settings import DutyChoice, UpSettings, WorkerSettings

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


def plan_cluster(settings: UpSettings, checkpoint: Checkpoint | None) -> list[Child]:
    """`checkpoint` is that of `--model`, unless the registry's models take its place."""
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
    # The model is pinned so that a restarted node cannot pick up another. The keys stay out of `ps`.
    shared = dict(settings) | dict.fromkeys(("api_key", "admin_key", "cluster_secret", "kv_port", "allow_insecure"))
    shared |= {"revision": checkpoint.id.revision} if checkpoint else {"model": ""}
    if "step_timeout_s" not in settings.model_fields_set:  # so that a hung node's requests move on before they time out
        shared["step_timeout_s"] = max(_LEAST_STEP_TIMEOUT_S, settings.stall_timeout_s / 2)
    gpus = usable_gpus(settings.device, settings.tensor_parallel_size)
    assigned = assign_gpus(gpus, counts, settings.tensor_parallel_size, settings.gpu_memory_share) if gpus else None
    if settings.kv_cache_size is None and not assigned:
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
            if assigned:
                own |= {"device": f"cuda:{assigned[role][index].gpu}", "gpu_memory_share": assigned[role][index].share}
            children.append(Child(f"{role}-{index + 1}", [role, *_flags(kind, shared | own)]))
    return children


def _flags(kind: type[Settings], values: dict[str, Any]) -> list[str]:
    return [
        flag(name) if value is True else f"{flag(name)}={value}"
        for name, field in kind.model_fields.items()
        if values[name] is not None and (values[name] != field.default or name == "model")
        for value in (values[name] if isinstance(values[name], list) else [values[name]])
    ]
