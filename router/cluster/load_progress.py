"""How far the fleet has come with a model."""

from dataclasses import dataclass

from common.identity import ModelId
from common.rpc.address import Address
from common.rpc.desired_models import ModelEntry
from common.rpc.protocol import Role, Stage
from router.cluster.fleet import Fleet, needed_stages
from router.errors import RequestError


@dataclass(frozen=True)
class LoadProgress:
    done: int
    total: int
    """This router, and each node of a role that the model needs."""
    awaited: str | None
    error: str | None


def missing_stages(fleet: Fleet, has_tower: bool) -> list[Stage]:
    present = {parent.status.role for parent in fleet.parents}
    return [stage for stage in needed_stages(has_tower) if not any(role.can_do(stage) for role in present)]


def load_progress(fleet: Fleet, entry: ModelEntry, is_open: bool, router_error: str | None) -> LoadProgress:
    parents = [parent for parent in fleet.parents if entry.has_tower or parent.status.role is not Role.ENCODE]
    ready = {node.parent or node.address for node in fleet.nodes if node.hosted(entry.model)}
    awaited = [] if is_open else ["the router"]
    ports = {Address(p.address.host, c.port) for p in parents for c in p.status.children if c.model == entry.model}
    phases = {
        node.parent: f" ({node.status.phase})" for node in fleet.nodes if node.address in ports and node.status.phase
    }
    awaited += [f"{parent}{phases.get(parent.address, '')}" for parent in parents if parent.address not in ready]
    done = 1 + len(parents) - len(awaited)
    awaited += [f"a node for {stage}" for stage in missing_stages(fleet, entry.has_tower)]
    errors = [f"the router: {router_error}"] if router_error else []
    for parent in parents:
        children = (
            child for child in parent.status.children if (child.model, child.version) == (entry.model, entry.version)
        )
        errors += [f"{parent}: {child.error}" for child in children if child.error]
    if not awaited:
        try:
            fleet.group(entry.model, entry.has_tower)
        except RequestError as error:
            errors.append(str(error))
    waiting = f"waiting for {awaited[0]}{f' and {len(awaited) - 1} more' * (len(awaited) > 1)}" if awaited else None
    return LoadProgress(done, done + len(awaited), waiting, errors[0] if errors else None)


def is_anywhere(fleet: Fleet, model: ModelId) -> bool:
    return any(
        node.hosted(model) or any(child.model == model for child in node.status.children) for node in fleet.nodes
    )
