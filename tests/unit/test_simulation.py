"""Faults whose timing matters, on the simulation's clock. `make simulate` runs many more seeds."""

import asyncio
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from common.engine.torch.scheduler import Scheduler
from common.rpc.peer_policy import PeerPolicy
from common.transfer.consumer import Consumer
from common.transfer.producer import Producer
from router.errors import RequestError
from router.request import Prompt
from simulation import model
from simulation.loop import current_process
from simulation.schedule import Schedule
from simulation.world import World

PHOTO = Prompt(model.MODEL, [1] * 70, [(1, model.piece(1, 33)), (35, model.piece(2, 33))])
ROUTER = "router-0"


def ask(world, prompt=PHOTO, max_tokens=60, output=None):
    return world.spawn(ROUTER, world.ask(prompt, max_tokens, [] if output is None else output))


def busy(world, role):
    servers = {name: world.processes[name].server for name in world.nodes if name.startswith(role)}
    return [name for name, server in servers.items() if server._owners and not world.processes[name].is_dead]


async def until(condition):
    async with asyncio.timeout(100):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("seed", range(20))
def test_a_schedule_keeps_the_invariants(seed):
    assert Schedule(seed).run()["messages"]


def test_a_seed_replays_exactly():
    def replay(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-m", "simulation", "--replay", "906"]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    first, second = (process.communicate()[0] for process in [replay("1"), replay("2")])
    assert first == second and "resuming" in first


@pytest.mark.parametrize("flaw", ["a lost consumer keeps its room", "a failed copy counts"])
def test_the_simulation_finds_a_planted_flaw(flaw, monkeypatch):
    if "lost" in flaw:
        monkeypatch.setattr(Producer, "peer_lost", lambda *_: None)
    else:
        close = Consumer._close
        monkeypatch.setattr(Consumer, "_close", lambda self, room, _: close(self, room, None))
    with pytest.raises((AssertionError, RequestError, TimeoutError)):
        for seed in range(300):
            Schedule(seed).run()


def keep_waiting_work(scheduler, ranked=Scheduler._by_right_to_stay):
    return sorted(ranked(scheduler), key=lambda each: each.is_streaming)


@pytest.mark.parametrize(
    ("method", "flawed", "finding"),
    [
        ("_by_right_to_stay", keep_waiting_work, "a stream with room to grow got no token"),
        ("_give_back_blocks", lambda *_: None, "a prompt holds blocks while it waits for an encoder"),
    ],
    ids=["streams give way to waiting work", "a prompt keeps its blocks"],
)
def test_the_simulation_finds_a_planted_stall(method, flawed, finding, monkeypatch):
    monkeypatch.setattr(Scheduler, method, flawed)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(300):
            Schedule(seed).run()


@pytest.mark.parametrize("role", ["encode", "prefill", "decode"])
@pytest.mark.parametrize(("fault", "noticed_within_s"), [("kill", 1), ("freeze", 5), ("isolate", 5)])
def test_a_fault_is_noticed_in_time_and_the_request_goes_on_elsewhere(role, fault, noticed_within_s):
    async def scenario():
        answer = ask(world)
        await until(lambda: busy(world, role))
        name = busy(world, role)[0]
        with world.cut(name, world.nodes + world.routers if fault == "isolate" else []):
            if fault != "isolate":
                world.kill(name) if fault == "kill" else world.processes[name].freeze()
            await asyncio.sleep(noticed_within_s)
            assert len(world.processes[ROUTER].fleet.nodes) == 5 and any("resuming" in line for line in world.log)
            assert await answer == model.answer(PHOTO, 60)

    (world := World(0, [2, 2, 2])).run(scenario())


def test_a_node_that_is_busy_with_a_long_step_is_not_taken_for_dead():
    async def scenario():
        assert await ask(world, max_tokens=3) == model.answer(PHOTO, 3) and not world.log

    (world := World(0, [1, 1, 1], step_s=lambda _: 60 * bool(world.loop.time() > 0.5))).run(scenario())


@pytest.mark.parametrize("role", ["encode", "prefill", "decode"])
def test_a_node_whose_step_hangs_ends_and_its_request_goes_on_elsewhere(role):
    def step_s(_):
        name = current_process().name
        if name.startswith(role) and busy(world, role) and not hung:
            hung.append(name)
            return 10_000
        return 0.01

    async def scenario():
        assert await ask(world) == model.answer(PHOTO, 60)
        assert 300 < world.loop.time() < 303 and world.processes[hung[0]].is_dead
        assert "--step-timeout-s" in world.log[0]

    hung = []
    (world := World(0, [2, 2, 2], step_s=step_s)).run(scenario())


def test_a_request_that_makes_a_step_fail_costs_the_rest_of_its_batch_nothing(monkeypatch):
    def step(runner, spans):
        if any(span.tokens[0] == 7 for span in spans):
            batches.append(len(spans))
            raise MemoryError
        return working_step(runner, spans)

    async def scenario():
        texts = [Prompt(model.MODEL, [number] * 5, []) for number in range(6)]
        answers = [ask(world, text, 150) for text in texts]
        await asyncio.sleep(0.1)
        with pytest.raises(RequestError, match="MemoryError"):
            await ask(world, Prompt(model.MODEL, [7], []))
        assert await asyncio.gather(*answers) == [model.answer(text, 150) for text in texts]
        assert batches.count(7) == len(world.errors) == 6 == 1 + sum("resuming" in line for line in world.log)
        world.errors.clear()

    batches, working_step = [], model.ModelRunner.step
    monkeypatch.setattr(model.ModelRunner, "step", step)
    (world := World(0, [0, 0, 0], ["both"], kv_cache_size=100)).run(scenario())


def test_an_answer_is_not_resumed_on_other_weights():
    async def scenario():
        answer = ask(world, Prompt(model.MODEL, [1] * 9, []), 150, output := [])
        await until(lambda: len(output) > 5)
        world.kill("worker-0")
        world.weights_digest = "fine-tuned"
        world.start("worker-0")
        with pytest.raises(RequestError, match="differ in dtype, quantization or weights"):
            await answer
        assert len(output) < 10 and await ask(world, Prompt(model.MODEL, [1] * 9, []), 3)

    (world := World(0, [0, 0, 0], ["both"])).run(scenario())


def test_without_a_node_a_request_waits_a_bounded_time():
    async def scenario():
        world.kill("decode-0")
        started_s = world.loop.time()
        with pytest.raises(RequestError, match="no decode node") as caught:
            await ask(world)
        assert caught.value.status == 503 and 30 <= world.loop.time() - started_s < 31

    (world := World(0, [1, 1, 1])).run(scenario())


def test_a_request_does_not_wait_for_a_node_of_a_model_that_is_being_unloaded():
    async def scenario():
        answer = ask(world, output=(output := []))
        await until(lambda: len(output) > 2)
        world.processes[ROUTER].fleet.note_unloaded({model.MODEL})
        world.kill("decode-0")
        with pytest.raises(RequestError, match="being unloaded"):
            await asyncio.wait_for(answer, 1)

    (world := World(0, [1, 1, 1])).run(scenario())


@pytest.mark.parametrize(("nodes", "survivors"), [(3, 1), (6, 3)])
def test_a_request_that_crashes_nodes_cannot_take_the_fleet_down(nodes, survivors):
    async def scenario():
        with pytest.raises(RequestError, match="not tried again"):
            await ask(world, Prompt(model.MODEL, [model.POISON, 1], []))
        assert sum(node.status.role == "decode" for node in world.processes[ROUTER].fleet.nodes) == survivors
        assert await ask(world) == model.answer(PHOTO, 60)

    (world := World(0, [1, 1, nodes])).run(scenario())


def test_streams_outlive_a_prompt_that_keeps_crashing_their_node():
    async def restart_for_ever():
        while True:
            await until(lambda: world.processes["worker-0"].is_dead)
            world.start("worker-0")

    async def scenario():
        restarts = asyncio.create_task(restart_for_ever())
        texts = [Prompt(model.MODEL, [number] * 5, []) for number in range(3)]
        answers = [ask(world, text, 150) for text in texts]
        await asyncio.sleep(0.3)
        with pytest.raises(RequestError, match="not tried again"):
            await ask(world, Prompt(model.MODEL, [model.POISON, 1], []))
        assert await asyncio.gather(*answers) == [model.answer(text, 150) for text in texts]
        restarts.cancel()

    (world := World(0, [0, 0, 0], ["both"], kv_cache_size=100)).run(scenario())


def test_a_stream_outlives_many_deaths_of_a_node_that_comes_back_on_its_address():
    async def scenario():
        answer = ask(world, max_tokens=120, output=(output := []))
        for count in range(12, 100, 12):
            await until(lambda count=count: len(output) >= count)
            world.kill("decode-0")
            world.start("decode-0")
        assert await answer == model.answer(PHOTO, 120)

    (world := World(0, [1, 1, 1])).run(scenario())


@pytest.mark.parametrize("peer", ["encode-0", "decode-0"])
def test_a_failed_transfer_is_avoided_for_a_while_and_bans_nobody(peer):
    async def serve_four(content):
        before, started_s = world.processes[peer].server.counters["steps"], world.loop.time()
        prompt = Prompt(model.MODEL, [1] * 9, [(index, model.piece(content + index, 1)) for index in range(8)])
        assert await asyncio.gather(*(ask(world, prompt, 9) for _ in range(4))) == [model.answer(prompt, 9)] * 4
        return world.processes[peer].server.counters["steps"] > before, world.loop.time() - started_s < 1

    async def scenario():
        with world.cut(peer, ["prefill-0"]):
            assert not (await serve_four(0))[1]
            assert await serve_four(10) == (False, True)
        await asyncio.sleep(31)
        assert await serve_four(20) == (True, True)

    (world := World(0, [2, 1, 2], embedding_cache_size=64 * 40)).run(scenario())


def test_a_node_that_may_not_dial_its_peer_fails_no_request():
    async def scenario(name):
        world.processes[name].server.inbox._peer_policy = PeerPolicy(None, ("10.0.0.0/8",))
        assert await ask(world) == model.answer(PHOTO, 60)
        return [line for line in world.log if ROUTER in line]

    lines = []
    for name in ("decode-0", "decode-1"):  # the prompt prefers one of them
        lines += (world := World(0, [1, 1, 2])).run(scenario(name))
    assert "--peer-networks" in lines[0]


@pytest.mark.parametrize("how", ["killed", "cut off"])
def test_nodes_free_what_a_lost_router_owned_also_when_their_peer_is_dead(how):
    async def scenario():
        world.processes["decode-0"].freeze()
        ask(world, output=(output := []))
        await until(lambda: output)
        assert world.processes["prefill-0"].server.load().kv_blocks_used
        with world.cut(ROUTER, world.nodes * (how == "cut off")):
            if how == "killed":
                world.kill(ROUTER)
            await asyncio.sleep(1 if how == "killed" else 11)
            assert not busy(world, "prefill") + busy(world, "encode")
            assert not world.processes["prefill-0"].server.load().kv_blocks_used

    (world := World(0, [1, 1, 1])).run(scenario())


@pytest.mark.parametrize(("handover_after_s", "is_resumed"), [(10, False), (0.1, True)])
def test_a_draining_node_takes_no_new_work_and_finishes_or_hands_over(handover_after_s, is_resumed):
    async def scenario():
        first = ask(world, output=(output := []))
        await until(lambda: len(output) > 2)
        (name,) = busy(world, "decode")
        leaving = asyncio.create_task(world.drain(name))
        await asyncio.sleep(0.01)
        later = [ask(world) for _ in range(2)]
        await asyncio.sleep(0.05)
        assert len(world.processes[name].server._owners) == 1
        assert await asyncio.gather(first, *later) == [model.answer(PHOTO, 60)] * 3
        await leaving
        assert any("resuming" in line for line in world.log) == is_resumed

    (world := World(0, [1, 1, 2], handover_after_s=handover_after_s, kv_cache_size=40)).run(scenario())


@pytest.mark.parametrize(("counts", "workers"), [([3, 1, 1], []), ([3, 0, 0], ["both"])])
def test_pieces_that_a_twin_has_made_unnecessary_are_no_fault(counts, workers):
    async def scenario():
        photo = Prompt(model.MODEL, [1] * 120, [(1 + 16 * index, model.piece(index, 16)) for index in range(6)])
        assert await asyncio.gather(*(ask(world, photo, 2) for _ in range(12))) == [model.answer(photo, 2)] * 12
        assert not world.log

    world = World(0, counts, workers, delay_s=lambda rng: 0.2 * rng.random() ** 4, embedding_cache_size=6 * 64)
    world.run(scenario())


def test_a_refused_piece_leaves_nothing_in_the_cache():
    async def scenario():
        piece = PHOTO.pieces[0][1]
        forged = type(piece)(model.piece(9, 33).features, 33, modality=piece.modality, key=piece.key)
        with pytest.raises(RequestError, match="do not match their key"):
            await ask(world, Prompt(model.MODEL, PHOTO.token_ids, [(1, forged), PHOTO.pieces[1]]))
        assert await ask(world) == model.answer(PHOTO, 60)

    (world := World(0, [1, 1, 1])).run(scenario())


def test_successful_requests_leave_no_objects_behind():
    async def objects_after(numbers):
        for number in numbers:
            await ask(world, Prompt(model.MODEL, [number] * 20, [(1, model.piece(number, 5))]), 3)
        await asyncio.sleep(2)
        gc.collect()
        return len(gc.get_objects())

    async def scenario():
        before = await objects_after(range(50))
        assert await objects_after(range(50, 250)) - before < 100

    (world := World(0, [1, 1, 1])).run(scenario())
