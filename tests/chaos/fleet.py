"""The processes of a run. Those on `steady`, and the first router, live through it, so that a leak would show."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

import httpx
import psutil

from common.scheduling.duty import DutyChoice
from support import tiny
from support.cluster import HELD

HOSTS = ("front", "steady", "shaky")
LAYOUTS = {
    "mixed": ("encode", "prefill", "decode", "worker"),
    "split": ("encode", "prefill", "decode"),
    "workers": ("encode", "worker"),
}
"""The nodes of each of the two hosts."""
_PORTS = {"router": 8000, "encode": 9101, "prefill": 9102, "decode": 9103, "worker": 9104}
_PULLS_FROM = {"encode": [], "prefill": ["encode"], "decode": ["prefill", "worker"], "worker": ["encode", "prefill"]}
_PATIENCE_S = 300


@dataclass
class Member:
    role: str
    host_name: str
    host: object
    process: object = None
    takes_requests: bool = False

    @property
    def address(self):
        return f"{self.host.address}:{_PORTS[self.role]}"

    def signal(self, number):
        os.kill(self.process.pid, number)

    def __str__(self):
        return f"{self.role} on {self.host_name}"


async def until(condition, what):
    deadline_s = time.monotonic() + _PATIENCE_S
    while not await condition():
        assert time.monotonic() < deadline_s, f"waited in vain for {what}"
        await asyncio.sleep(0.1)


class Fleet:
    def __init__(self, cluster, hosts, transport, layout):
        self.cluster, self.hosts, self._transport = cluster, hosts, transport
        self.steady, self.shaky = ([Member(role, name, hosts[name]) for role in LAYOUTS[layout]] for name in HOSTS[1:])
        self.nodes = self.steady + self.shaky
        self._duties = cycle(["both", "prefill", "both", "decode"])  # of the worker that comes and goes
        self.routers = [Member("router", name, hosts[name]) for name in ("front", "shaky")]
        self._http = httpx.AsyncClient(timeout=2, trust_env=False)

    async def start(self, *members):
        for member in members:
            flags = ["--host", "0.0.0.0", "--port", _PORTS[member.role], "--cluster-secret", "known to the whole run"]
            if member.role == "router":
                flags += [f"--node={node.address}" for node in self.nodes]
            else:
                flags += ["--dtype", "float32", "--device", "cpu", "--threads", 1, "--transport", self._transport]
                flags += ["--handover-after-s", 0.5]
                flags += [] if member.role == "encode" else ["--kv-cache-size", 160 * tiny.KV_BLOCK_BYTES]
                flags += [] if member.role == "decode" else ["--embedding-cache-size", "1MiB"]
            if member.role == "worker" and member in self.shaky:
                flags += ["--duty", next(self._duties)]
            self.cluster.start(member.role, *flags, host=member.host)
            member.process = self.cluster.processes[-1]
        await self.complete()

    async def stop(self, number, *members):
        async def have_ended():
            return all(member.process.poll() is not None for member in members)

        for member in members:
            member.takes_requests = False
            member.signal(number)
        await until(have_ended, "a process to end")
        statuses = {member.process.poll() for member in members}
        assert number != signal.SIGTERM or statuses == {0}, f"a drain ended with status {statuses}"

    async def complete(self):
        async def sees_all():
            for member in (*self.nodes, *self.routers):
                status = member.process.poll()
                assert status is None, f"{member} ended by itself, with {status}:\n{self.cluster.log()[-10_000:]}"
            return [[node["state"] for node in view] for view in await self._views()] == [
                ["ready"] * len(self.nodes)
            ] * 2

        await until(sees_all, "both routers to see every node")
        for router in self.routers:
            router.takes_requests = True

    async def settle(self):
        async def is_whole():
            nodes = [node for view in await self._views() for node in view]
            return len(nodes) == 2 * len(self.nodes) and not any(node[name] for node in nodes for name in HELD)

        async def is_swept():
            return not any(host.segments() for host in self.hosts.values())

        await until(is_whole, "every pool to be whole")
        await until(is_swept, "/dev/shm to be empty")

    async def steady_nodes_have_met(self):
        """Whether each is connected to all those on its host that it may pull from."""
        addresses = {member.role: member.address for member in self.steady}
        for member in self.steady:
            with member.host.entered():
                connections = psutil.Process(member.process.pid).net_connections("tcp")
            peers = {f"{each.raddr.ip}:{each.raddr.port}" for each in connections if each.raddr}
            if any(addresses[role] not in peers for role in _PULLS_FROM[member.role] if role in addresses):
                return False
        return True

    def footprint(self):
        """Of each process that lives through the run: MiB of memory but for files, descriptors, and mapped pools.

        Nodes connect when they first need to. So two footprints compare only if the same nodes have met.
        """
        measured = {}
        for member in (self.routers[0], *self.steady):
            process = psutil.Process(member.process.pid)
            family = [process, *process.children(recursive=True)]
            regions = [region for each in family for region in each.memory_maps(grouped=False)]
            pools = len({region.path for region in regions if "memfd:triptych" in region.path})
            anonymous = sum(region.anonymous for region in regions) / 2**20
            measured[member.role] = round(anonymous), sum(each.num_fds() for each in family), pools
        return measured

    async def change_duties(self, rng, tally):
        """For ever. A worker or router that a fault has struck may not answer."""
        while True:
            await asyncio.sleep(rng.uniform(0.02, 0.4))
            url = f"http://{rng.choice(self.routers).address}/v1/fleet"
            with suppress(httpx.TransportError):
                if workers := [
                    node for node in (await self._http.get(url)).json()["nodes"] if node["role"] == "worker"
                ]:
                    duty = rng.choice(list(DutyChoice))
                    reply = await self._http.post(f"{url}/nodes/{rng.choice(workers)['id']}", json={"duty": duty})
                    assert reply.status_code in (200, 404, 503), reply.text
                    tally[duty.value] += reply.is_success

    async def transports(self):
        return sorted({name for view in await self._views() for node in view for name in node["transports"]})

    async def _views(self):
        with suppress(httpx.TransportError):
            return [(await self._http.get(f"http://{each.address}/v1/fleet")).json()["nodes"] for each in self.routers]
        return []
