"""A router's `/metrics`: its own, and those of the nodes that have no `--metrics-port` to be scraped on."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from prometheus_client.core import GaugeMetricFamily

from common.identity import ModelId
from common.rpc.inspection import inspect
from common.rpc.peer_policy import PeerPolicy
from common.rpc.protocol import DRAINING, Role
from common.telemetry.families import build_info, exposition, snapshot
from router.cluster.fleet import Fleet
from router.telemetry import metrics


async def scrape(
    fleet: Fleet, peer_policy: PeerPolicy, is_ready: bool, models: Iterable[str], devices_needed: dict[ModelId, int]
) -> bytes:
    for model in models:
        metrics.expect_requests(model)
    ready = GaugeMetricFamily("triptych_ready", "Whether this router can serve a request.", is_ready)
    nodes = GaugeMetricFamily("triptych_nodes", "Nodes that this router reaches.", labels=["node_role", "state"])
    counts = Counter((parent.status.role, parent.status.state) for parent in fleet.parents)
    for role in Role:
        for state in ("loading", "ready", "empty", DRAINING):
            nodes.add_metric([role, state], counts[role, state])
    documentation = "Devices with an encoder and a worker that the present traffic of all routers needs."
    needed = GaugeMetricFamily("triptych_devices_needed", documentation, labels=["model", "revision"])
    for id_, devices in devices_needed.items():
        needed.add_metric([id_.name, id_.public_revision], devices)
    processes = [({"role": "router"}, snapshot([ready, nodes, needed, build_info(), *metrics.registry.collect()]))]
    unscraped = {parent.address for parent in fleet.parents if not parent.status.has_metrics_port}
    relayed = [n for n in fleet.nodes if n.address in unscraped or (n.parent in unscraped and n.status.models)]
    for node, found in zip(relayed, await inspect([node.address for node in relayed], peer_policy), strict=True):
        if found:
            processes.append((found.labels | {"node": str(node.parent or node.address)}, found.families))
    return await asyncio.to_thread(exposition, processes)
