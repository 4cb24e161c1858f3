"""One seed's fleet, traffic and faults, and what must hold after them."""

import asyncio
import math
import random
from collections import Counter

from common.rpc.protocol import Assign, Assignment
from common.scheduling.duty import DutyChoice
from common.scheduling.tenant import Priority, Tenant
from router.errors import RequestError
from router.request import Prompt
from simulation import model
from simulation.loop import current_process
from simulation.world import World

_TRAFFIC_S, _PATIENCE_S, _QUIET_S = 2, 600, 12
_FLOOD_REQUESTS = 16
_FAULTS = ["kill", "kill", "drain", "freeze", "isolate", "cut", "reset", "kill router"]
_DUTIES = [*DutyChoice, DutyChoice.PREFILL, DutyChoice.DECODE]


class Schedule:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        lag_s, busy_s = rng.choice([0.001, 0.02, 0.2]), rng.choice([0.05, 0.5, 7])
        self.tally, self._busy_s = Counter(schedules=1), busy_s
        counts, workers = [rng.randint(1, 2) for _ in range(3)], []
        if rng.random() < 0.6:  # workers alone, or with nodes of either or both roles
            counts[1:] = rng.choice([(0, 0), (0, 0), (1, 0), (0, 1), (1, 1)])
            workers = rng.choices(["both", "both", "prefill", "decode"], k=rng.randint(1, 3))
        self._has_flood = rng.random() < 0.3
        encode_s = rng.choice([0.03, 0.5]) if self._has_flood else 0.03

        def step_s(rng):
            usual_s = encode_s if current_process().name.startswith("encode") else 0.03
            return rng.random() * (busy_s if rng.random() < 0.02 else usual_s)

        self.world = World(
            seed,
            counts,
            workers,
            routers=rng.randint(1, 2),
            delay_s=lambda rng: lag_s * rng.random() ** 4,
            step_s=step_s,
            kv_cache_size=rng.choice([12, 14, 40]),
            embedding_cache_size=64 * rng.choice([9, 30]),
            chunk_tokens=rng.choice([7, 32, 200]),
            max_batch=rng.choice([2, 8]),
            encode_batch=rng.randint(1, 3),
            local_prefill_tokens=rng.choice([0, 20, 256]),
            handover_after_s=rng.choice([0, 0.3, 10]),
        )
        self._duty_rng = random.Random(f"{seed} duties")
        self._changes_duties = len(workers) > 1 and self._duty_rng.random() < 0.7
        self._has_pins = self._changes_duties or any(duty not in ("auto", "both") for duty in workers)
        self._faulty, self._closings, self._turns = set(), 0, []

    def run(self):
        self.world.run(self._play())
        return self.tally

    async def _play(self):
        rng, world = self._rng, self.world
        faults = rng.choices(_FAULTS, k=rng.choice([0, 1, 2, 3, 5]))
        parts = [self._request(random.Random(rng.random())) for _ in range(rng.randint(3, 12))]
        parts += self._flood(random.Random(rng.random())) if self._has_flood else []
        parts += [self._fault(kind, random.Random(rng.random())) for kind in faults]
        parts += [self._change_duties(self._duty_rng)] if self._changes_duties else []
        async with asyncio.timeout(_PATIENCE_S):
            await asyncio.gather(*parts)
            # Loading is several steps, and each may be slow. After faults, the quiet time allows for that.
            while not faults and not all(world.processes[name].server._model for name in world.nodes):  # noqa: ASYNC110
                await asyncio.sleep(1)
        for _ in range(math.ceil(self._busy_s) + (_QUIET_S if faults else 1)):
            await asyncio.sleep(1)
            if not world.leftovers():
                break
        assert not world.leftovers(), world.leftovers()
        unexpected = [line for line in world.log if not (self._has_pins and "no node has the duty" in line)]
        assert faults or not unexpected, "a node that was only busy was given up"
        self.tally["messages"] += world.network.messages
        self.tally["stream steps"] += world.stalls.checked_tokens
        self.tally["resumptions"] += sum("resuming" in line for line in world.log)
        for name in ("preemptions", "local_prefills", "tokens_not_pulled"):
            self.tally[name] += sum(world.processes[node].server.counters[name] for node in world.nodes)
        await world.spawn(world.routers[0], self._compare(self._prompt(rng), 4))  # the caches are sound too

    def _prompt(self, rng):
        """From few enough parts that prompts share prefixes and pieces. Some go on from an earlier answer."""
        if self._turns and rng.random() < 0.4:
            earlier = rng.choice(self._turns)
            return Prompt(model.MODEL, earlier.token_ids + [3] * rng.randint(0, 5), earlier.pieces)
        tokens, pieces = [rng.randrange(2)] * rng.choice([1, 16, 21]), []
        for _ in range(rng.choice([0, 1, 3])):
            pieces.append((len(tokens), model.piece(rng.randrange(3), rng.choice([5, 16, 33]))))
            tokens += [0] * pieces[-1][1].rows
        return Prompt(model.MODEL, tokens + rng.choices(range(model.POISON), k=rng.randint(0, 5)), pieces)

    async def _compare(self, prompt, max_tokens, **options):
        output, expected = [], model.answer(prompt, max_tokens)
        try:
            await self.world.ask(prompt, max_tokens, output, **options)
            if len(prompt.token_ids) + max_tokens < model.CONTEXT - 65:
                self._turns.append(Prompt(model.MODEL, prompt.token_ids + output, prompt.pieces))
        finally:
            if output != expected[: len(output)]:
                self.world.errors.append(f"a wrong answer: {output}, not {expected}")

    def _flood(self, rng):
        """New photos or long texts of one priority, which need several times what the pools hold, and two streams."""
        priority, clients, has_photos = rng.choice(list(Priority)), rng.choice(["f", "fghijklm"]), rng.random() < 0.7
        kinds = rng.choice([3, _FLOOD_REQUESTS])  # a prompt may find that its twin has computed it meanwhile
        self.tally["floods"] += 1

        def prompt(number):
            pieces = [(20 + 33 * index, model.piece(3 + 2 * number + index, 33)) for index in range(2 * has_photos)]
            return Prompt(model.MODEL, [2 + number] * 90, pieces)

        flood = [
            (prompt(n % kinds), rng.choice([1, 3]), Tenant(rng.choice(clients), 1, priority))
            for n in range(_FLOOD_REQUESTS)
        ]
        streams = [
            (Prompt(model.MODEL, [500 + n] * 9, []), 90, Tenant("s", 1, rng.choice(list(Priority)))) for n in range(2)
        ]
        return [self._request(random.Random(rng.random()), each) for each in flood + streams]

    async def _request(self, rng, given=None):
        await asyncio.sleep(_TRAFFIC_S * rng.random() ** 3)
        router = self.world.processes[rng.choice(self.world.routers)]
        tenant = Tenant(rng.choice("ab"), 1, rng.choice(list(Priority)))
        prompt, max_tokens, tenant = given or (self._prompt(rng), rng.choice([1, 2, 9, 60]), tenant)
        options = {"tenant": tenant, "pause_s": rng.choice([0, 0, 0.1])}
        task = self.world.spawn(router.name, self._compare(prompt, max_tokens, **options))
        if rng.random() < 0.25:
            self.world.loop.call_later(rng.random() ** 3, task.cancel)
        while not (task.done() or router.is_dead):
            await asyncio.wait([task], timeout=1)
        error = task.exception() if task.done() and not task.cancelled() else None
        is_blamed = isinstance(error, RequestError) and error.code == "crashes_nodes"
        if error and not (is_blamed and self._closings > 1):
            raise error
        self.tally["blamed" if error else "answered" if task.done() and not task.cancelled() else "cancelled"] += 1

    async def _change_duties(self, rng):
        world = self.world
        for _ in range(rng.choice([3, 20])):
            await asyncio.sleep(_TRAFFIC_S * rng.random() ** 3 / 2)
            workers = [node for node in world.processes[world.routers[0]].fleet.nodes if node.status.duty]
            if workers and not world.processes[world.routers[0]].is_dead:
                message = Assign(Assignment.of(rng.choice(_DUTIES)), by_operator=True)
                world.processes[world.routers[0]].context.copy().run(rng.choice(workers).assign, message)
                self.tally["duty changes"] += 1

    async def _fault(self, kind, rng):
        world = self.world
        await asyncio.sleep(_TRAFFIC_S * rng.random() ** 2 * rng.choice([1, 1, 4]))
        everyone, duration_s = world.nodes + world.routers, rng.choice([0.05, 1, 5, 12]) * rng.uniform(0.7, 1)
        name = rng.choice({"kill router": world.routers, "kill": world.nodes, "drain": world.nodes}.get(kind, everyone))
        if name in self._faulty:
            return
        self._faulty.add(name)
        self.tally["faults"] += 1
        self._closings += 2 if kind == "reset" or name in world.routers else 1  # which may all look like deaths
        others = [rng.choice(everyone)] if kind == "cut" else everyone
        world.note(f"{kind} {name}{f' from {others[0]}' * (kind == 'cut')} for {duration_s:.2f} s")
        if kind == "freeze":
            world.processes[name].freeze()
            await asyncio.sleep(duration_s)
            world.processes[name].thaw()
        elif kind in ("isolate", "cut"):
            with world.cut(name, others):
                await asyncio.sleep(duration_s)
        elif kind == "reset":
            for _, connection in sorted(world.network.connections.items()):
                if rng.random() < 0.3:
                    connection.reset()
        else:
            await world.drain(name) if kind == "drain" else world.kill(name)
            await asyncio.sleep(duration_s)
            world.start(name)
        self._faulty.remove(name)
