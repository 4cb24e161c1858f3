"""A router's `/metrics`: its own, and those of the nodes that have no `--metrics-port` to be scraped on."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from prometheus_client.core import GaugeMetricFamily

from common.rpc.inspection import inspect
from common.rpc.peer_policy import Trust
from common.rpc.protocol import DRAINING, Role
from common.telemetry.families import exposition, snapshot
from router.cluster.fleet import Fleet
from router.telemetry import metrics


async def scrape(fleet: Fleet, trust: Trust, is_ready: bool, models: Iterable[str]) -> bytes:
    for model in models:
        metrics.expect_requests(model)
    ready = GaugeMetricFamily("triptych_ready", "Whether this router can serve a request.", is_ready)
    nodes = GaugeMetricFamily("triptych_nodes", "Nodes that this router reaches.", labels=["node_role", "state"])
    counts = Counter((host.status.role, host.status.state) for host in fleet.hosts)
    for role in Role:
        for state in ("loading", "ready", "empty", DRAINING):
            nodes.add_metric([role, state], counts[role, state])
    processes = [({"role": "router"}, snapshot([ready, nodes, *metrics.registry.collect()]))]
    unscraped = {host.address for host in fleet.hosts if not host.status.has_metrics_port}
    relayed = [n for n in fleet.nodes if n.address in unscraped or (n.host in unscraped and n.status.models)]
    for node, found in zip(relayed, await inspect([node.address for node in relayed], trust), strict=True):
        if found:
            processes.append((found.labels | {"node": str(node.host or node.address)}, found.families))
    return await asyncio.to_thread(exposition, processes)
