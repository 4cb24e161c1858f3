"""`make simulate-scale`: the same traffic on fleets of several sizes, to see what grows with the fleet."""

import argparse
import asyncio
import random
from collections import Counter
from statistics import mean
from unittest.mock import patch

from rich.console import Console
from rich.table import Table

from common.rpc.protocol import read_message
from router.request import Prompt
from simulation import model
from simulation.loop import current_process
from simulation.network import Socket
from simulation.world import World

_IDLE_S, _PIECES, _TOKENS = 2, 4, 32


class Census:
    """Counts the messages that arrive, by the kind of process and of message."""

    def __init__(self):
        self.counts, self._deliver = Counter(), Socket.deliver

    def deliver(self, socket, frames):
        if frames:
            kind = type(read_message(frames[bool(socket.endpoint)])).__name__
            self.counts["router" if socket.process.name.startswith("router") else "node", kind] += 1
        self._deliver(socket, frames)

    def take(self):
        counts, self.counts = self.counts, Counter()
        return counts


async def request(world, rng, number, delay_s):
    await asyncio.sleep(delay_s)
    pieces = [(1 + 9 * index, model.piece(rng.randrange(256), rng.randint(1, 8))) for index in range(_PIECES)]
    prompt, started_s = Prompt(model.MODEL, [number % model.POISON] * 40, pieces), world.loop.time()
    assert await world.spawn(rng.choice(world.routers), world.ask(prompt, _TOKENS, [])) == model.answer(prompt, _TOKENS)
    return world.loop.time() - started_s


async def measure(world, census, rate, duration_s):
    rng, nodes, routers = random.Random(0), len(world.nodes), len(world.routers)
    census.take()
    await asyncio.sleep(_IDLE_S)
    idle, count, started_s = census.take(), rate * duration_s, world.loop.time()
    times_s = await asyncio.gather(*(request(world, rng, number, number / rate) for number in range(count)))
    busy, elapsed_s = census.take(), world.loop.time() - started_s
    work = sum(
        n
        for (side, kind), n in busy.items()
        if side == "router" and kind not in ("Ping", "Status", "Tokens", "OfferedInAll")
    )
    dials = sum(world.network.dialled.values()) - nodes * routers
    return {
        "Heartbeats to a router, per second": f"{idle['router', 'Ping'] / _IDLE_S / routers:,.0f}",
        "Statuses to a router, per second": f"{busy['router', 'Status'] / elapsed_s / routers:,.0f}",
        "Other messages to it per request, without tokens": f"{work / count:.1f}",
        "Tokens in a message": f"{count * _TOKENS / busy['router', 'Tokens']:.1f}",
        "New connections between nodes, per request": f"{dials / count:.2f}",
        "Open ones at the end": f"{len(world.network.connections) - nodes * routers:,}",
        "Mean duration of a request": f"{mean(times_s):.3f} s",
    }


def run(nodes, options):
    counts, census = [nodes - 2 * (nodes // 3), nodes // 3, nodes // 3], Census()
    world = World(0, counts, routers=options.routers, kv_cache_size=400, embedding_cache_size=64 * 200, encode_batch=8)
    own_hosts = patch("common.node.base.memory_domain", lambda: current_process().name)
    with own_hosts, patch.object(Socket, "deliver", lambda socket, frames: census.deliver(socket, frames)):
        return world.run(measure(world, census, options.rate, options.seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[10, 100, 1000], help="a third in each role")
    parser.add_argument("--routers", type=int, default=2)
    parser.add_argument("--rate", type=int, default=200, help="requests per second")
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    columns = [run(nodes, options) for nodes in options.nodes]
    table = Table("", *(f"{nodes:,} nodes" for nodes in options.nodes))
    for row in columns[0]:
        table.add_row(row, *(column[row] for column in columns))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
