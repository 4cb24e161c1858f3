"""How far the fleet has come with a model."""

from dataclasses import dataclass

from common.identity import ModelId
from common.rpc.desired_models import Entry
from common.rpc.protocol import Role
from router.cluster.fleet import Fleet
from router.errors import RequestError


@dataclass(frozen=True)
class Survey:
    done: int
    total: int
    """This router, and each node of a role that the model needs."""
    awaited: str | None
    error: str | None


def missing_roles(fleet: Fleet, has_tower: bool) -> list[Role]:
    present = {host.status.role for host in fleet.hosts}
    return [role for role in Role if role not in present and (has_tower or role is not Role.ENCODE)]


def survey(fleet: Fleet, entry: Entry, is_open: bool, router_error: str | None) -> Survey:
    hosts = [host for host in fleet.hosts if entry.has_tower or host.status.role is not Role.ENCODE]
    ready = {node.host or node.address for node in fleet.nodes if node.hosted(entry.model)}
    awaited = [] if is_open else ["the router"]
    awaited += [str(host) for host in hosts if host.address not in ready]
    done = 1 + len(hosts) - len(awaited)
    awaited += [f"a node for {role}" for role in missing_roles(fleet, entry.has_tower)]
    errors = [f"the router: {router_error}"] if router_error else []
    for host in hosts:
        guests = (guest for guest in host.status.guests if (guest.model, guest.stamp) == (entry.model, entry.stamp))
        errors += [f"{host}: {guest.error}" for guest in guests if guest.error]
    if not awaited:
        try:
            fleet.team(entry.model, entry.has_tower)
        except RequestError as error:
            errors.append(str(error))
    waiting = f"waiting for {awaited[0]}{f' and {len(awaited) - 1} more' * (len(awaited) > 1)}" if awaited else None
    return Survey(done, done + len(awaited), waiting, errors[0] if errors else None)


def is_anywhere(fleet: Fleet, model: ModelId) -> bool:
    return any(node.hosted(model) or any(guest.model == model for guest in node.status.guests) for node in fleet.nodes)
