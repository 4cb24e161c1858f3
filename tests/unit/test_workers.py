"""Workers in the simulation: alone, with a duty, and among prefill and decode nodes."""

import asyncio
from itertools import pairwise

import pytest

from common.rpc.protocol import Handoff
from common.scheduling.tenant import Priority, Tenant
from router.deadlines.admission import AdmissionController
from router.deadlines.policy import Reservation
from router.errors import RequestError
from router.generation.states import TRANSITIONS, AttemptState
from router.request import Prompt
from simulation import model
from simulation.world import World

ROUTER = "router-0"
CHAT = Prompt(model.MODEL, [1] * 9, [])


def photo(content):
    return Prompt(model.MODEL, [1] * 70, [(1, model.piece(content, 33)), (35, model.piece(content + 1, 33))])


def ask(world, prompt, max_tokens=20, output=None, **options):
    return world.spawn(ROUTER, world.ask(prompt, max_tokens, [] if output is None else output, **options))


async def check(world, prompt, max_tokens=20, **options):
    assert await ask(world, prompt, max_tokens, **options) == model.answer(prompt, max_tokens)


def counted(world, counter):
    counts = {name: world.processes[name].server.counters[counter] for name in world.nodes if "encode" not in name}
    return {name: count for name, count in counts.items() if count}


async def until(condition):
    async with asyncio.timeout(100):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def test_workers_share_the_requests_and_move_no_kv():
    async def scenario():
        await asyncio.gather(*(check(world, photo(content)) for content in range(0, 24, 2)))
        assert counted(world, "handoffs") == {}
        assert list(counted(world, "tokens_computed").values()) == [4 * (70 + 19)] * 3

    (world := World(0, [1, 0, 0], ["auto"] * 3, kv_cache_size=60)).run(scenario())


def test_a_shared_system_prompt_does_not_draw_every_stream_to_one_worker():
    async def scenario():
        await check(world, Prompt(model.MODEL, [1] * 130, []))
        await asyncio.gather(*(check(world, Prompt(model.MODEL, [1] * 130 + [n], []), 50) for n in range(2, 14)))
        assert min(counted(world, "tokens_computed").values()) > 4 * 50 and len(counted(world, "steps")) == 2

    (world := World(0, [1, 0, 0], ["auto"] * 2, kv_cache_size=200)).run(scenario())


def test_a_later_turn_finds_its_worker():
    async def scenario():
        answers = await asyncio.gather(*(ask(world, photo(content)) for content in range(0, 12, 2)))
        for content, answer in zip(range(0, 12, 2), answers, strict=True):
            await check(world, Prompt(model.MODEL, [*photo(content).token_ids, *answer, 4], photo(content).pieces))
        assert sum(counted(world, "tokens_cached").values()) == 6 * 80  # which includes most of each answer

    (world := World(0, [2, 0, 0], ["auto"] * 8, kv_cache_size=60)).run(scenario())


@pytest.mark.parametrize(
    ("counts", "workers", "prefills", "decodes"),
    [
        ([1, 0, 0], ["prefill", "decode"], "worker-0", "worker-1"),
        ([1, 1, 0], ["decode"], "prefill-0", "worker-0"),
        ([1, 0, 1], ["prefill"], "worker-0", "decode-0"),
        ([1, 1, 0], ["prefill"], "prefill-0", "worker-0"),  # nothing else can decode
    ],
)
def test_a_worker_is_either_half_of_a_hand_off(counts, workers, prefills, decodes):
    async def scenario():
        await asyncio.gather(*(check(world, photo(content)) for content in range(0, 8, 2)))
        await asyncio.sleep(0.1)
        assert list(counted(world, "handoffs")) == [prefills] and counted(world, "steps")[decodes] >= 19

    (world := World(0, counts, workers, kv_cache_size=60)).run(scenario())


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_worker_does_everything_when_the_other_duty_has_no_node(survivor):
    async def scenario():
        answer = ask(world, photo(0), 60, output := [])
        await until(lambda: len(output) > 5)
        world.kill(f"worker-{1 - survivor}")
        assert await answer == model.answer(photo(0), 60)
        await check(world, photo(2))

    (world := World(0, [1, 0, 0], ["prefill", "decode"])).run(scenario())


def test_a_busy_worker_hands_sequences_to_an_idle_decode_node():
    async def scenario():
        await asyncio.gather(*(check(world, photo(content), 60) for content in range(0, 16, 2)))
        assert 0 < counted(world, "handoffs")["worker-0"] < 8

    (world := World(0, [1, 0, 1], ["both"], kv_cache_size=100)).run(scenario())


@pytest.mark.parametrize(("counts", "workers"), [([1, 1, 1], []), ([1, 0, 0], ["auto"])])
def test_a_stream_has_a_token_in_every_step_while_photos_wait_and_are_prefilled(counts, workers):
    """It has a deadline, or it would pause between its steps to leave them the cores."""

    async def scenario():
        chat, times_s = ask(world, CHAT, 180, output := [], due_s=1e9), []
        await until(lambda: output)
        world.processes["encode-0"].freeze()
        world.loop.call_later(0.5, world.processes["encode-0"].thaw)
        photos = asyncio.gather(*(check(world, photo(content), 2) for content in range(0, 12, 2)))
        while not photos.done():
            count = len(output)
            await until(lambda count=count: len(output) > count)
            times_s.append(world.loop.time())
        assert times_s[-1] - times_s[0] > 0.5 and max(b - a for a, b in pairwise(times_s)) < 0.015
        assert await chat == model.answer(CHAT, 180)

    (world := World(0, counts, workers, kv_cache_size=80)).run(scenario())


def test_an_interactive_photo_takes_a_full_worker_from_background_streams():
    async def scenario():
        options = {"tenant": Tenant(priority=Priority.BACKGROUND)}
        flood = [ask(world, Prompt(model.MODEL, [n] * 60, []), 120, **options) for n in range(2, 6)]
        await asyncio.sleep(0.3)
        await check(world, photo(0), tenant=Tenant(priority=Priority.INTERACTIVE))
        assert counted(world, "preemptions") and not any(each.done() for each in flood)
        for number, each in enumerate(flood, 2):
            assert await each == model.answer(Prompt(model.MODEL, [number] * 60, []), 120)

    (world := World(0, [1, 0, 0], ["auto"], kv_cache_size=24)).run(scenario())


def test_a_deadline_reckons_with_the_prompts_that_wait_on_a_worker():
    def admit():
        group = world.processes[ROUTER].fleet.group(model.MODEL, needs_encoder=False)
        AdmissionController().check([Reservation(Tenant(), world.loop.time() + 0.2, 0, 10, 2)], group)

    async def scenario():
        admit()
        chats = asyncio.gather(*(check(world, Prompt(model.MODEL, [n] * 160, [])) for n in range(60)))
        await asyncio.sleep(0.06)
        with pytest.raises(RequestError, match="deadline"):
            admit()
        await chats
        await asyncio.sleep(2)
        admit()

    (world := World(0, [1, 0, 0], ["auto"], kv_cache_size=1000, chunk_tokens=64)).run(scenario())


def test_a_request_that_crashes_workers_leaves_the_last():
    async def scenario():
        with pytest.raises(RequestError, match="2 worker nodes in a row"):
            await ask(world, Prompt(model.MODEL, [model.POISON, 1], []))
        await check(world, photo(0))

    (world := World(0, [1, 0, 0], ["auto"] * 3)).run(scenario())


@pytest.mark.parametrize(("counts", "workers"), [([1, 1, 1], []), ([1, 0, 0], ["auto"])])
def test_a_step_that_fails_only_as_a_whole_batch_interrupts_nobody(counts, workers, monkeypatch):
    step, failures = model.ModelRunner.step, [MemoryError("once")]

    def failing_step(runner, spans):
        if len(spans) == 3 and spans[0].start > 15 and failures:
            raise failures.pop()
        return step(runner, spans)

    async def scenario():
        await asyncio.gather(*(check(world, Prompt(model.MODEL, [n] * 9, [])) for n in range(3)))
        assert not failures and not any("resuming" in line for line in world.log)
        world.errors.clear()  # the node has logged it

    monkeypatch.setattr(model.ModelRunner, "step", failing_step)
    (world := World(0, counts, workers)).run(scenario())


def test_only_requests_without_blocks_count_as_waiting():
    async def scenario():
        answers = [ask(world, Prompt(model.MODEL, [n] * 9, []), 50) for n in range(5)]
        results = await asyncio.gather(*answers, return_exceptions=True)
        assert [getattr(result, "code", None) for result in results] == [None] * 4 + ["overloaded"]

    (world := World(0, [1, 0, 0], ["auto"], max_batch=2, max_waiting=2)).run(scenario())


def test_a_message_out_of_turn_interrupts_the_attempt_and_not_the_request():
    async def scenario():
        answer, server = ask(world, CHAT, 30, output := []), world.processes["worker-0"].server
        await until(lambda: output)
        server.reply(Handoff(*server._owners, b""))
        assert await answer == model.answer(CHAT, 30)
        assert "HANDOFF came in the state STREAMING" in world.log[0]

    (world := World(0, [1, 0, 0], ["auto"])).run(scenario())


def test_every_state_of_an_attempt_can_be_reached_and_leads_to_streaming():
    def reachable(state):
        found = {state}
        while more := {after for (before, _), after in TRANSITIONS.items() if before in found} - found:
            found |= more
        return found

    assert reachable(AttemptState.NEW) == set(AttemptState) - {AttemptState.ENDED}
    assert all(AttemptState.STREAMING in reachable(state) for state in reachable(AttemptState.NEW))
