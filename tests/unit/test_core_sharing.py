"""How nodes on one device share it: the rule, the nodes that follow it, and the kernels."""

import asyncio
import threading
import time

import pytest
import torch

from common.kernels.native import Kernels
from common.scheduling.cores import Demand, allot, longest_paused_step_s, stream_pause_s
from common.scheduling.tenant import Priority, Tenant
from router.request import Prompt
from simulation import model
from simulation.loop import current_process
from simulation.world import World

BACKGROUND, NORMAL, INTERACTIVE = Priority


@pytest.mark.parametrize(
    ("demands", "threads"),
    [
        ([(NORMAL, False, 8)], [8]),
        ([(NORMAL, False, 8), (NORMAL, True, 8)], [4, 4]),
        ([(BACKGROUND, False, 8), (NORMAL, True, 8)], [0, 8]),
        ([(NORMAL, False, 8), (INTERACTIVE, True, 8)], [0, 8]),
        ([(INTERACTIVE, False, 8), (NORMAL, True, 8), (NORMAL, False, 8)], [4, 4, 0]),
        ([(BACKGROUND, False, 8), (NORMAL, True, 2)], [6, 2]),
        ([(NORMAL, False, 8), (NORMAL, True, 2)], [6, 2]),
        ([(NORMAL, False, 8)] * 9, [1] * 9),
    ],
)
def test_busy_nodes_split_the_cores_and_the_most_urgent_go_first(demands, threads):
    demands = [Demand(*each) for each in demands]
    assert [allot(own, demands[:index] + demands[index + 1 :], 8) for index, own in enumerate(demands)] == threads


@pytest.mark.parametrize(
    ("stream", "media", "shares"),
    [
        (NORMAL, BACKGROUND, {"encode-0": (2, 16), "decode-0": (2, 0)}),
        (INTERACTIVE, NORMAL, {"encode-0": (2, 4), "decode-0": (2, 0)}),
    ],
)
def test_an_encoder_gives_way_to_a_stream_on_its_cores_and_still_advances(stream, media, shares):
    def share_of(name):
        share = world.processes[name].server.share
        return share.threads, share.rest_ratio

    async def scenario():
        photo = Prompt(model.MODEL, [1] * 9, [(1 + index, model.piece(index, 1)) for index in range(6)])
        chat = world.ask(Prompt(model.MODEL, [1] * 9, []), 180, output := [], Tenant(priority=stream))
        chat = world.spawn("router-0", chat)
        await asyncio.sleep(0.1)
        answer = world.spawn("router-0", world.ask(photo, 1, [], Tenant(priority=media)))
        await asyncio.sleep(0.03)
        assert {name: share_of(name) for name in shares} == shares
        before = len(output)
        await answer
        rest_ratio = shares["encode-0"][1]
        assert 5 * rest_ratio <= len(output) - before <= 8 * (1 + rest_ratio)  # every step takes as long
        await chat
        await asyncio.sleep(0.01)
        assert {share_of(name) for name in world.nodes} == {(2, 0)}

    (world := World(0, [1, 1, 1])).run(scenario())


@pytest.mark.parametrize(("media", "has_deadline"), [(NORMAL, False), (INTERACTIVE, False), (NORMAL, True)])
def test_a_stream_pauses_between_steps_for_media_as_urgent_unless_it_has_a_deadline(media, has_deadline):
    async def scenario():
        photo = Prompt(model.MODEL, [1] * 15, [(1 + index, model.piece(index, 1)) for index in range(12)])
        chat = world.spawn(
            "router-0",
            world.ask(Prompt(model.MODEL, [1] * 9, []), 180, output := [], due_s=1e9 if has_deadline else None),
        )
        await asyncio.sleep(0.1)
        answer = world.spawn("router-0", world.ask(photo, 1, [], Tenant(priority=media)))
        before, shares = len(output), []
        while not answer.done():
            shares.append([world.processes[name].server.share.threads for name in ("encode-0", "decode-0")])
            await asyncio.sleep(0.001)
        tokens = len(output) - before
        await asyncio.gather(answer, chat)
        assert tokens >= 12 if has_deadline else 2 <= tokens <= 5  # every step takes as long
        assert [1, 1] in shares

    (world := World(0, [1, 1, 1])).run(scenario())


def test_a_prompt_that_ends_a_pause_waits_for_the_streams_token():
    async def next_step_tokens(counters):
        before = counters["tokens_computed"]
        while counters["tokens_computed"] == before:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return counters["tokens_computed"] - before

    async def scenario():
        worker, photo = world.processes["worker-0"].server, Prompt(model.MODEL, [1] * 9, [(1, model.piece(0, 1))])
        asked = [world.spawn("router-0", world.ask(Prompt(model.MODEL, [1] * 9, []), 50, []))]
        await asyncio.sleep(0.5)
        asked.append(world.spawn("router-0", world.ask(photo, 1, [])))
        await asyncio.sleep(0.1)
        await next_step_tokens(worker.counters)  # a pause begins
        asked.append(world.spawn("router-0", world.ask(Prompt(model.MODEL, [2] * 12, []), 1, [])))
        assert [await next_step_tokens(worker.counters) for _ in range(2)] == [1 + 1, 1 + 11]
        await asyncio.gather(*asked)

    def step_s(_):
        return 0.5 if current_process().name == "encode-0" and world.loop.time() > 0.9 else 0.02

    (world := World(0, [1, 0, 0], ["both"], step_s=step_s, chunk_tokens=64)).run(scenario())


@pytest.mark.parametrize("gap_s", [0.05, 0.149, 0.15, 0.3])
def test_the_longest_step_for_a_gap_fills_it(gap_s):
    step_s = longest_paused_step_s(gap_s)
    assert step_s + stream_pause_s(NORMAL, [Demand(NORMAL, False, 2)], step_s) == pytest.approx(gap_s)


@pytest.mark.parametrize(("step_s", "pause_s"), [(0.01, 0.04), (0.05, 0.1), (0.2, 0)])
def test_a_pause_never_makes_a_stream_halting(step_s, pause_s):
    assert stream_pause_s(NORMAL, [Demand(NORMAL, False, 2)], step_s) == pytest.approx(pause_s)
    assert stream_pause_s(NORMAL, [Demand(NORMAL, True, 2), Demand(BACKGROUND, False, 2)], step_s) == 0


@pytest.mark.parametrize("share", [(1, 0), (4, 16), (1, 4)])
def test_the_kernels_give_the_same_result_while_their_share_changes(share):
    def switch():
        while not is_done.is_set():
            for each in (share, (4, 0)):
                kernels.share_cores(*each)
                time.sleep(0.003)

    kernels, is_done, threads = Kernels(torch.float32), threading.Event(), torch.get_num_threads()
    layer, x = kernels.pack(torch.randn(1024, 512), None), torch.randn(512, 512)
    expected, switcher = kernels.linear(layer, x), threading.Thread(target=switch)
    torch.set_num_threads(4)
    switcher.start()
    try:
        assert all(torch.equal(kernels.linear(layer, x), expected) for _ in range(5))
    finally:
        is_done.set()
        switcher.join()
        kernels.share_cores(2**30, 0)
        torch.set_num_threads(threads)
