"""The operator's choice of a worker's duty. The worker keeps it, so all routers see it."""

import asyncio
import logging
import time

from common.rpc.protocol import Assign, Assignment, Role
from common.scheduling.duty import DutyChoice
from router.cluster.fleet import Fleet
from router.cluster.node import Node
from router.errors import RequestError

log = logging.getLogger(__name__)

_PATIENCE_S = 5


async def set_duty(fleet: Fleet, id_: str, choice: DutyChoice) -> Node:
    """Returns once the worker has taken it."""
    node = next((node for node in fleet.nodes if node.status.id == id_), None)
    if node is None:
        raise RequestError(f"there is no node {id_[:80]!r}; /v1/fleet lists them", status=404, code="node_not_found")
    if node.status.role is not Role.WORKER:
        raise RequestError(f"{node} has one fixed job; only a worker's duty can be set", param="duty")
    if choice is DutyChoice.AUTO and not node.status.assignment.is_pinned:
        return node
    reason = f"An operator set the duty of {id_} to {choice}."
    node.assign(Assign(Assignment.of(choice, reason, time.time_ns()), by_operator=True))
    try:
        async with asyncio.timeout(_PATIENCE_S):
            while not node.status.assignment.follows(choice):
                await fleet.changed.wait()
    except TimeoutError:
        raise RequestError(f"{node} did not confirm the change", status=503, code="no_nodes") from None
    log.info("%s", reason)
    return node
