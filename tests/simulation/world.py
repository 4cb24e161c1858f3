"""A fleet in the simulation, and the faults that can befall it."""

import asyncio
import logging
from collections import Counter
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from common.errors import FatalError
from common.rpc.address import Address
from common.rpc.protocol import Role
from common.rpc.rooms import Transport
from common.scheduling.duty import DutyChoice
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import DEFAULT_TENANT
from router.balance.balancer import Balancer
from router.cluster.fleet import Fleet
from router.deadlines.policy import Reservation
from router.generation.retry_loop import Answer, Generator
from simulation import model
from simulation.loop import Loop, Process, current_process
from simulation.network import Network, Socket
from simulation.stalls import StallCheck
from triptych.nodes import SERVERS
from triptych.settings import UpSettings

_SETTINGS = UpSettings.model_construct(transport=Transport.TCP, kv_cache_size=20, embedding_cache_size=12 * 64)


class World(logging.Handler):
    """`counts` are of encode, prefill and decode nodes, and `workers` are duties. `kv_cache_size` counts blocks."""

    def __init__(
        self,
        seed,
        counts,
        workers=(),
        routers=1,
        delay_s=lambda _: 0.001,
        step_s=lambda _: 0.01,
        balances=True,
        **settings,
    ):
        super().__init__()
        self.loop, self.network = Loop(step_s), Network(seed, delay_s)
        self.log, self.errors = [], []
        self.stalls = StallCheck(self.errors)
        self.processes = {}
        self.weights_digest, self.balances = "", balances
        self.settings = _SETTINGS.model_copy(update=settings)
        self._duties = {f"worker-{number}": DutyChoice(duty) for number, duty in enumerate(workers)}
        roles = zip(("encode", "prefill", "decode"), counts, strict=True)
        self.nodes = [*(f"{role}-{number}" for role, count in roles for number in range(count)), *self._duties]
        self.routers = [f"router-{number}" for number in range(routers)]
        self._seed, self._all, self._chores = seed, [], []

    def run(self, scenario):
        async def main():
            for name in self.nodes + self.routers:
                self.start(name)
            await asyncio.sleep(0.5)
            try:
                return await scenario
            finally:
                await self._wind_up()

        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        with self._wired_in():
            try:
                result = self.loop.run_until_complete(main())
            finally:
                self.loop.close()
                assert not self.errors, self.errors[0]
        return result

    def start(self, name):
        self.processes[name] = process = Process(name, f"{self._seed} {len(self._all)}")
        self._all.append(process)
        process.context.run(self._boot, process)

    def kill(self, name):
        process = self.processes[name]
        process.freeze()
        process.is_dead = True
        for socket in process.sockets:
            socket.close()

    async def drain(self, name):
        await self.spawn(name, self.processes[name].server.drain())
        self.kill(name)

    @contextmanager
    def cut(self, name, others):
        pairs = Counter(frozenset((name, other)) for other in others)
        self.network.cuts += pairs
        yield
        self.network.cuts -= pairs

    def spawn(self, name, coroutine):
        return self.loop.create_task(coroutine, context=self.processes[name].context.copy())

    def tokens(self, prompt, max_tokens, tenant=DEFAULT_TENANT, due_s=None):
        """Call this in a router."""
        rows, arrival_ns = sum(piece.rows for _, piece in prompt.pieces), int(self.loop.time() * 1e9)
        reservation = Reservation(tenant, due_s, rows, len(prompt.token_ids), max_tokens)
        return current_process().generator.tokens(Answer(prompt), SamplingParams(max_tokens), arrival_ns, reservation)

    async def ask(self, prompt, max_tokens, output, tenant=DEFAULT_TENANT, pause_s=0, due_s=None):
        """Run this in a router."""
        async with aclosing(self.tokens(prompt, max_tokens, tenant, due_s)) as tokens:
            while len(output) < max_tokens:
                output.append((await anext(tokens))[0])
                await asyncio.sleep(pause_s)
        return output

    def leftovers(self):
        """What keeps the fleet from being as it was at the start."""
        found = []
        for name in self.nodes:
            server = self.processes[name].server
            load = server._status().load
            held = load.running, load.waiting, load.rooms, load.kv_blocks_used, load.embedding_pages_used
            if any(held) or server._owners or server.share._demand:
                found.append(f"{name} still holds {load}")
        for name in self.routers:
            nodes = [node for node in self.processes[name].fleet.nodes if node.status.state == "ready"]
            if len(nodes) != len(self.nodes) or any(
                node.assigned or node.assigned_tokens or node.attempts for node in nodes
            ):
                found.append(f"{name} has given up a node, or still counts work")
        return found

    def note(self, text):
        self.log.append(f"{self.loop.time():8.3f} {getattr(current_process(), 'name', '*')}: {text}")

    def emit(self, record):
        self.note(record.getMessage())
        if record.levelno >= logging.ERROR:
            self.errors.append(self.format(record))

    def nodes_of(self, router):
        return self.nodes

    def _boot(self, process):
        if process.name in self.routers:
            addresses = [Address("127.0.0.1", 1 + self.nodes.index(name)) for name in self.nodes_of(process.name)]
            process.fleet = Fleet(addresses, self.settings.node_wait_s)
            process.generator, work = Generator(process.fleet, self.settings), process.fleet.discover()
            process.balancer = Balancer(process.fleet, process.generator.meters, self.settings.targets)
            if self.balances:
                self._chores.append(self.spawn(process.name, process.balancer.run()))
        else:
            own = {"port": 1 + self.nodes.index(process.name), "duty": self._duties.get(process.name)}
            settings = self.settings.model_copy(update=own)
            process.server = SERVERS[Role(process.name.partition("-")[0])](settings)
            work = self._serve(process)
        self._chores.append(self.spawn(process.name, work))

    async def _serve(self, process):
        try:
            await process.server.serve()
        except FatalError as error:
            self.note(str(error))
            self.kill(process.name)

    async def _wind_up(self):
        errors = self.errors + [task.exception() for task in self._chores if task.done() and task.exception()]
        log, tasks = list(self.log), asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        for process in self._all:
            process.thaw()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.errors, self.log = errors, log

    @contextmanager
    def _wired_in(self):
        with ExitStack() as stack:
            for target, new in self.replacements().items():
                stack.enter_context(patch(target, new))
            yield

    def replacements(self):
        sockets = {"new_socket": lambda *_: Socket(self.network), "Channel": Socket.opened}
        return {
            **{f"common.rpc.{side}.{name}": new for side in ("link", "listener") for name, new in sockets.items()},
            "common.engine.torch.engine.ModelRunner": partial(
                model.ModelRunner, lambda: self.kill(current_process().name)
            ),
            "common.node.server.fetch_checkpoint": lambda *_, **__: model.CHECKPOINT,
            "encode_node.runner.family_of": lambda _: model.FAMILY,
            "common.node.server.Weights": lambda *_: SimpleNamespace(digest=self.weights_digest),
            "common.node.server.Compute.choose": lambda *_: model.COMPUTE,
            "common.supervisor.models.ModelSupervisor._reconcile": lambda _: None,
            "common.transfer.pages.memory_domain": lambda: None,
            "common.transfer.segments.keep_sweeping": lambda: None,
            "common.node.server.usable_cores": lambda: 2,
            **self.stalls.replacements(),
            "gc.freeze": lambda: None,
            "time.monotonic": self.loop.time,
            "time.time_ns": lambda: int(self.loop.time() * 1e9),
            "secrets.randbits": lambda bits: current_process().rng.getrandbits(bits),
            "secrets.token_hex": lambda size: current_process().rng.randbytes(size).hex(),
            "logging.root.handlers": [self],
        }
