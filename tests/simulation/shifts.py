"""Traffic that moves from text to photos to video to long prompts, and how much of it a fleet keeps on target."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from common.scheduling.step_cost import StepCost
from common.scheduling.traffic import RequestClass, Targets, merged
from router.balance.capacity import CapacityModel, Costs
from router.balance.layout import identical_devices
from router.balance.search import best_option
from router.request import Prompt
from simulation import model
from simulation.devices import CHUNK_TOKENS, KV_TOKENS, MAX_BATCH, PIECE_ROWS, StatedCosts, new_piece

MODELS = {
    "tower-heavy": StatedCosts(step_s=0.02, token_s=0.00012, context_s=1e-7, row_s=0.0008),
    "decoder-heavy": StatedCosts(step_s=0.03, token_s=0.0003, context_s=2e-7, row_s=0.00015),
}
TARGETS = Targets(ttft_s=4, media_ttft_s=6, gap_s=0.1)


class Shape(NamedTuple):
    """Each request has from half to one and a half times these tokens."""

    text_tokens: int
    pieces: int
    output_tokens: int


_CHAT = Shape(300, 0, 100)
PHASES = {
    "text": {_CHAT: 1},
    "photos": {_CHAT: 0.3, Shape(100, 4, 60): 0.7},
    "video": {_CHAT: 0.3, Shape(100, 16, 60): 0.7},
    "long prompts": {_CHAT: 0.3, Shape(5000, 0, 60): 0.7},
}


class Phase(NamedTuple):
    name: str
    rate: float
    duration_s: float


def capacity(costs, phase):
    """From the stated costs, not from measured ones."""
    traffic = []
    for shape, share in PHASES[phase.name].items():
        tokens = shape.text_tokens + (rows := shape.pieces * PIECE_ROWS)
        traffic.append(RequestClass(share, bool(rows), rows, shape.pieces, tokens, tokens, shape.output_tokens))
    streamed = sum(each.rate * each.output_tokens for each in traffic)
    context = sum(each.rate * each.output_tokens * each.prompt_tokens for each in traffic) / streamed
    prompt, stream = (
        StepCost(costs.step_s, costs.token_s, CHUNK_TOKENS),
        StepCost(costs.step_s, costs.token_s + context * costs.context_s),
    )
    return CapacityModel(
        Costs(costs.row_s, prompt, stream, 0.004, MAX_BATCH, KV_TOKENS), merged(traffic, phase.rate), TARGETS
    )


def phase_at(name, load, costs, devices, duration_s):
    """At that share of the rate which the best layout for it is predicted to sustain."""
    best = best_option(capacity(costs, Phase(name, 1, duration_s)), identical_devices(devices))
    return Phase(name, load * best.headroom, duration_s)


@dataclass
class Tally:
    sent: Counter = field(default_factory=Counter)
    missed: Counter = field(default_factory=Counter)
    layouts: list = field(default_factory=list)
    """Each phase, time since its start, and the layout that came then."""
    misses: list = field(default_factory=list)
    """Each phase, and the time since its start at which a request that missed had arrived."""


async def play(world, phases, seed=0, most_misses=float("inf")):
    """A phase has the same requests whatever came before. It ends early once more than `most_misses` have missed."""
    tally, loop, undecided, in_progress = Tally(), world.loop, set(), Counter(dict.fromkeys(world.routers, 0))

    async def request(phase, at_s, prompt, max_tokens, router):
        def miss():
            if task in undecided:
                undecided.remove(task)
                tally.missed[phase.name] += 1
                tally.misses.append((phase.name, at_s))

        task, count, last_s = asyncio.current_task(), 0, None
        late = loop.call_later(TARGETS.first_token_s(bool(prompt.pieces)), miss)
        async with aclosing(world.tokens(prompt, max_tokens)) as tokens:
            while count < max_tokens:
                await anext(tokens)
                if last_s is None:
                    late.cancel()
                elif loop.time() - last_s > TARGETS.gap_s:
                    miss()
                count, last_s = count + 1, loop.time()
        undecided.discard(task)
        in_progress[router] -= 1

    def note_layout(phase, at_s):
        if world.balances and not world.processes[world.routers[-1]].is_dead:
            layouts = [each["layout"] for each in world.processes[world.routers[-1]].balancer.describe()]
            if layouts and (not tally.layouts or tally.layouts[-1][2] != layouts[0]):
                tally.layouts.append((phase.name, at_s, layouts[0]))

    tasks = {}
    for phase in phases:
        rng, start_s, at_s = random.Random(f"{seed} {phase.name}"), loop.time(), 0
        while (at_s := at_s + rng.expovariate(phase.rate)) < phase.duration_s:
            await asyncio.sleep(start_s + at_s - loop.time())
            if tally.missed.total() > most_misses:
                return tally
            if tally.sent.total() % max(1, int(phase.rate / 4)) == 0:
                note_layout(phase, at_s)
            prompt, max_tokens = _draw(rng, phase)
            alive = [name for name in world.routers if not world.processes[name].is_dead]
            router = min(alive, key=in_progress.get) if world.are_replicas else alive[tally.sent.total() % len(alive)]
            in_progress[router] += 1
            tally.sent[phase.name] += 1
            undecided.add(task := world.spawn(router, request(phase, at_s, prompt, max_tokens, router)))
            tasks[task] = world.processes[router]
        await asyncio.sleep(start_s + phase.duration_s - loop.time())
    while any(not (task.done() or tasks[task].is_dead) for task in undecided):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    for task in filter(asyncio.Task.done, tasks):
        task.result()
    return tally


def _draw(rng, phase):
    (shape,) = rng.choices(list(PHASES[phase.name]), list(PHASES[phase.name].values()))
    text, output = (round(tokens * rng.uniform(0.5, 1.5)) for tokens in (shape.text_tokens, shape.output_tokens))
    pieces = [(1 + index * PIECE_ROWS, new_piece(rng)) for index in range(shape.pieces)]
    return Prompt(model.MODEL, [rng.getrandbits(30)] * (text + len(pieces) * PIECE_ROWS), pieces), output
