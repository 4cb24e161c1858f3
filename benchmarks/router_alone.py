"""`make bench-router`: a real router on one core, against stand-in nodes and clients on the others. Linux only."""

import argparse
import asyncio
import json
import os
import sys
import time
from contextlib import AsyncExitStack, suppress
from itertools import cycle, islice
from statistics import median, quantiles

import httpx
import psutil
import uvloop
from rich.console import Console
from rich.table import Table
from stand_ins import StandIn
from tokenizers import Tokenizer

from common.config.checkpoint import fetch_checkpoint
from common.config.resources import allow_many_files
from common.config.settings import Settings
from common.rpc import protocol
from common.rpc.address import reserve_port
from common.rpc.link import Link
from common.rpc.peer_policy import DEFAULT_POLICY
from common.rpc.protocol import Role
from common.scheduling.sampling_params import SamplingParams
from triptych.bench.inputs import Inputs

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_STREAM_TOKENS, _STREAM_TOKENS_PER_S = 400, 25
_PROBES, _SHORT_REQUESTS, _SHORT_CLIENTS = 400, 3200, 32
_PATIENCE_S = 300


class Connection(asyncio.Protocol):
    """A client that only counts, since one that parsed would be slower than the router."""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._parts.append(data)
        self.first_s = self.first_s or time.perf_counter() * (b"data: " in data)
        if data.endswith(b"0\r\n\r\n"):
            self._ended.set_result(None)

    async def ask(self, text, tokens, priority="normal"):
        """Returns the time to the first token."""
        message = {"role": "user", "content": text}
        body = json.dumps({"model": MODEL, "messages": [message], "max_tokens": tokens, "stream": True}).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nX-Triptych-Priority: {priority}\r\n"
        self._parts, self.first_s, self._ended = [], 0, asyncio.get_running_loop().create_future()
        sent_s = time.perf_counter()
        self.transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        await self._ended
        reply = b"".join(self._parts)
        assert reply.count(b'"content":') == tokens + 1 and b'"length"' in reply, reply[-500:]
        return self.first_s - sent_s


class Rig:
    def __init__(self, nodes, ports, processes):
        self.nodes, self.ports, self.processes, self.inputs = nodes, ports, processes, Inputs(0)

    def cpu_s(self):
        """Of all the routers' threads."""
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in self.processes)

    async def clients(self, count, work, step_s=0.0):
        """Returns the seconds that passed, and those of the routers' CPU."""

        async def connect(port):
            return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]

        for node in self.nodes:
            node.step_s = step_s
        connections = [await connect(port) for port in islice(cycle(self.ports), count)]
        started_s, cpu_s = time.perf_counter(), self.cpu_s()
        async with asyncio.timeout(_PATIENCE_S):
            await asyncio.gather(*map(work, connections))
        spent = time.perf_counter() - started_s, self.cpu_s() - cpu_s
        for connection in connections:
            connection.transport.close()
        return spent

    async def idle(self):
        elapsed_s, cpu_s = await self.clients(1, lambda _: asyncio.sleep(5))
        return f"{cpu_s / elapsed_s:.1%}"

    async def first_token(self, priority):
        async def work(connection):
            for _ in range(_PROBES):
                times_ms.append(1000 * await connection.ask(self.inputs.chat(), 2, priority))
                await asyncio.sleep(0.002)

        times_ms = []
        await self.clients(1, work, step_s=0.002)
        return _spread(times_ms)

    async def without_router(self, model):
        """What the first token's time owes to the stand-in, its sockets and the client's waking."""
        tokens, times_ms = asyncio.Queue(), []
        link = Link(
            self.nodes[2].address, lambda message, _: tokens.put_nowait(message), print, peer_policy=DEFAULT_POLICY
        )
        for attempt in range(_PROBES):
            sent_s = time.perf_counter()
            link.send(protocol.LocalPrefill(attempt, model, [1] * 60, 60, SamplingParams(2), 0, [], 0, 0))
            for _ in ("Admitted", "the first token"):
                await tokens.get()
            times_ms.append(1000 * (time.perf_counter() - sent_s))
            await tokens.get()
            await asyncio.sleep(0.002)
        link.close()
        return _spread(times_ms)

    async def requests(self):
        async def work(connection):
            for _ in range(_SHORT_REQUESTS // _SHORT_CLIENTS):
                await connection.ask(self.inputs.chat(), 2)

        return f"{1000 * (await self.clients(_SHORT_CLIENTS, work))[1] / _SHORT_REQUESTS:.2f} ms"

    async def streams(self, count, step_s):
        """Requests and their first tokens count too."""
        elapsed_s, cpu_s = await self.clients(count, lambda each: each.ask(self.inputs.chat(), _STREAM_TOKENS), step_s)
        return f"{count * _STREAM_TOKENS / elapsed_s:,.0f} tok/s, {1e6 * cpu_s / count / _STREAM_TOKENS:.0f} µs"


def _spread(times_ms):
    return f"{median(times_ms):.2f} / {quantiles(times_ms, n=100)[98]:.2f} ms"


async def start_router(nodes, core, stack):
    port = reserve_port()
    flags = ["--model", MODEL, "--port", str(port), "--log-level", "warning", *(f"--node={n.address}" for n in nodes)]
    process = await asyncio.create_subprocess_exec(
        "taskset", "-c", str(core), sys.executable, "-m", "triptych", "router", *flags
    )
    stack.push_async_callback(process.wait)
    stack.callback(process.kill)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http, asyncio.timeout(_PATIENCE_S):
        while True:
            await asyncio.sleep(0.5)
            with suppress(httpx.TransportError):
                known = (await http.get("/v1/fleet")).json()["nodes"]
                if len(known) == len(nodes) and (await http.get("/ready")).is_success:
                    return port, process


async def measure(checkpoint, vocabulary, count, routers, core):
    async with AsyncExitStack() as stack:
        nodes = [
            StandIn(role, checkpoint.id, vocabulary)
            for role in islice(cycle([Role.ENCODE, Role.PREFILL, Role.DECODE]), count)
        ]
        for node in nodes:
            stack.callback(node.close)
        rig = Rig(nodes, *zip(*[await start_router(nodes, core, stack) for _ in range(routers)], strict=True))
        await rig.first_token("normal")
        step_s = 1 / _STREAM_TOKENS_PER_S
        return {
            "CPU when idle": await rig.idle(),
            "First token, median / p99": await rig.first_token("normal"),
            "The same through prefill": await rig.first_token("background"),
            "The same without a router": await rig.without_router(checkpoint.id),
            "CPU for a request": await rig.requests(),
            "200 paced streams": await rig.streams(200, step_s),
            "1,000 paced streams": await rig.streams(1000, step_s),
            "1,000 unpaced streams": await rig.streams(1000, 0),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 30, 300], help="a third in each role")
    parser.add_argument("--routers", type=int, default=1, help="which share the one core")
    options = parser.parse_args()
    allow_many_files()
    core, *others = os.sched_getaffinity(0)
    os.sched_setaffinity(0, others)
    checkpoint = fetch_checkpoint(Settings(model=MODEL), weights=False)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    words = [token for token in range(tokenizer.get_vocab_size()) if tokenizer.decode([token]).strip().isalpha()]
    columns = [uvloop.run(measure(checkpoint, words, count, options.routers, core)) for count in options.nodes]
    table = Table("", *(f"{count} nodes" for count in options.nodes))
    for row in columns[0]:
        table.add_row(row, *(column[row] for column in columns))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
