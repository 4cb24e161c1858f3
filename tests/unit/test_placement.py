"""Where work goes: first the rules alone, then whole fleets in the simulation."""

import asyncio
import random
from collections import Counter

import pytest

from common.scheduling.tenant import Priority, Tenant
from router.deadlines.admission import AdmissionController
from router.deadlines.policy import Reservation
from router.errors import RequestError
from router.placement.cache_index import CacheIndex, prefix_keys
from router.placement.policy import Ring, place_pieces, place_prompt, place_sequence, spare_streams
from router.request import Prompt
from simulation import model
from simulation.world import World

seeds = pytest.mark.parametrize("seed", range(10))


@seeds
def test_pieces_are_spread_evenly_and_the_same_way_by_every_router(seed):
    rng = random.Random(seed)
    keys = [rng.randbytes(32) for _ in range(13)]
    placed = place_pieces(keys + keys[:2], {}, Ring("abc"), lambda _: 0)
    assert placed[13:] == placed[:2]
    assert max(Counter(placed[:13]).values()) == 5
    assert place_pieces(keys, {}, Ring("cba"), lambda _: 0) == placed[:13]
    assert place_pieces(keys, {keys[0]: "a"}, Ring("ab"), {"a": 100, "b": 0}.get) == ["a"] + ["b"] * 12


@seeds
def test_pieces_that_would_stall_streams_go_to_harmless_encoders_and_then_to_few_others(seed):
    rng, ring = random.Random(seed), Ring("abcd")
    keys = [rng.randbytes(32) for _ in range(8)]
    placed = dict(zip(keys, place_pieces(keys, {}, ring, lambda _: 0), strict=True))

    def counts(stalling, room):
        return Counter(spare_streams(placed, dict.fromkeys("abcdz", room), stalling).values())

    assert counts("abcdz", 5) == {"a": 5, "b": 3}
    assert counts("abcd", 5) == {"z": 5, "a": 3}
    assert counts("ab", 9).keys() <= set("cdz")
    assert counts("", 9) == counts("abcdz", 0) == dict.fromkeys("abcd", 2)


@seeds
def test_a_large_fleet_is_balanced_by_looking_at_a_few_nodes(seed):
    rng, loads = random.Random(seed), dict.fromkeys(map(str, range(200)), 0)
    ring, grown = Ring(loads), Ring([*loads, "new"])
    for _ in range(2000):  # all with the same system prompt
        candidates = ring.candidates(b"same", ["7"], rng.getrandbits(64))
        assert len(candidates) <= 8
        loads[place_sequence(100, {"7": 90}, candidates, loads.get)] += 1
    assert max(loads.values()) <= 13
    keys = [rng.randbytes(32) for _ in range(1000)]
    assert sum(ring.preferred(key, 1) != grown.preferred(key, 1) for key in keys) < 30


def test_a_prompt_follows_its_prefix_until_the_queue_there_is_longer():
    assert place_prompt(1000, {"b": 800}, ["a", "b"], {"a": 0, "b": 700}.get) == "b"
    assert place_prompt(1000, {"b": 800}, ["a", "b"], {"a": 0, "b": 900}.get) == "a"


def test_prefixes_are_told_apart_by_their_media_and_forgotten_with_their_node():
    known, tokens = CacheIndex(), list(range(1000))
    known.note_prefixes(prefix_keys("m", tokens, [(600, b"cat")]), "a")
    assert known.cached_tokens(prefix_keys("m", tokens + [0] * 99, [(600, b"cat")]), "ab") == {"a": 992}
    assert known.cached_tokens(prefix_keys("m", tokens, [(600, b"dog")]), "ab") == {"a": 512}
    assert known.cached_tokens(prefix_keys("m", tokens, [(600, b"cat")]), "b") == {}


def total(world, role, counter):
    return sum(world.processes[name].server.counters[counter] for name in world.nodes if name.startswith(role))


async def turn(world, prompt, router="router-0", **options):
    """Returns the next turn's prompt."""
    output = await world.spawn(router, world.ask(prompt, 20, [], **options))
    assert output == model.answer(prompt, 20)
    return Prompt(model.MODEL, [*prompt.token_ids, *output, 4, 5, 6], prompt.pieces)


def photo(content):
    return Prompt(model.MODEL, [1] * 70, [(1, model.piece(content, 33)), (35, model.piece(content + 1, 33))])


def test_later_turns_find_their_decode_node_and_compute_only_what_is_new():
    async def scenario():
        prompts = await asyncio.gather(*(turn(world, photo(content)) for content in range(0, 12, 2)))
        before = total(world, "prefill", "tokens_computed"), total(world, "decode", "tokens_cached")
        await asyncio.sleep(0.1)
        for prompt in prompts:
            await turn(world, prompt)
        assert (total(world, "prefill", "tokens_computed"), before[1]) == (before[0], 0)
        assert total(world, "decode", "tokens_cached") == 6 * 80  # which includes most of each answer

    (world := World(0, [8, 8, 8], kv_cache_size=60)).run(scenario())


def test_another_router_finds_the_same_caches_and_only_the_lacking_kv_is_sent():
    async def scenario():
        later = await turn(world, photo(0))
        await asyncio.sleep(0.1)
        await turn(world, later, "router-1")
        assert total(world, "encode", "pieces_encoded") == 2
        assert (total(world, "prefill", "tokens_cached"), total(world, "decode", "tokens_not_pulled")) == (64, 80)

    (world := World(0, [3, 3, 3], routers=2)).run(scenario())


def test_a_decode_node_that_has_lost_the_media_declines():
    async def scenario():
        later = await turn(world, photo(0))
        for number in range(3):
            await turn(world, Prompt(model.MODEL, [number + 7] * 150, []), "router-1")
        before = total(world, "decode", "local_prefills")
        await turn(world, later)
        assert total(world, "decode", "local_prefills") == before and not world.log

    (world := World(0, [1, 1, 1], routers=2)).run(scenario())


@pytest.mark.parametrize(
    ("settings", "options", "is_local"),
    [
        ({}, {}, True),
        ({"local_prefill_tokens": 0}, {}, False),
        ({"local_prefill_tokens": 29}, {}, False),
        ({}, {"tenant": Tenant(priority=Priority.BACKGROUND)}, False),
    ],
)
def test_which_short_prompts_skip_the_hand_off(settings, options, is_local):
    async def scenario():
        await turn(world, Prompt(model.MODEL, [1] * 30, []), **options)
        assert (total(world, "decode", "local_prefills"), total(world, "prefill", "steps")) == (is_local, not is_local)

    (world := World(0, [1, 1, 1], **settings)).run(scenario())


@pytest.mark.parametrize(("streams", "handoff_s", "is_local"), [(0, 0.002, 1), (8, 0.002, 0), (8, 0.5, 1)])
def test_on_separate_devices_the_measured_costs_decide(streams, handoff_s, is_local):
    async def scenario():
        prefill, decode = world.processes["router-0"].fleet.nodes[1:]
        for node in (prefill, decode):
            world.processes[f"{node.status.role}-0"].server._publisher.publish = lambda: None
        await asyncio.sleep(0.1)
        decode.status.device, decode.assigned = "another", streams
        decode.status.stats.prompt_profile = prefill.status.stats.prompt_profile = [(1, 0.01), (64, 0.05)]
        prefill.status.stats.handoff_s = handoff_s
        await turn(world, Prompt(model.MODEL, [1] * 30, []))
        assert total(world, "decode", "local_prefills") == is_local

    (world := World(0, [1, 1, 1])).run(scenario())


def test_a_large_fleet_reports_seldom_but_when_asked_and_keeps_few_idle_links():
    async def scenario():
        fleet = world.processes["router-0"].fleet
        for content in range(0, 240, 2):
            await turn(world, photo(content))
        dialled = sum(node.status.counters.get("pieces_encoded", 0) > 0 for node in fleet.nodes)
        assert 32 <= len(world.processes["prefill-0"].server.inbox._sources) < 55 < dialled and not world.log
        await asyncio.sleep(1)
        world.spawn("router-0", world.ask(photo(250), 100, []))
        told, steps = set(), Counter(world.processes["decode-0"].server.counters)["steps"]
        for _ in range(50):
            await asyncio.sleep(0.01)
            told.add(fleet.nodes[-1].status.counters["steps"])
        await world.spawn("router-0", fleet.refresh())
        assert (
            len(told) <= 4 and steps < total(world, "decode", "steps") <= fleet.nodes[-1].status.counters["steps"] + 1
        )

    (world := World(0, [64, 1, 1])).run(scenario())


def test_a_deadline_reckons_with_the_prompts_that_wait_on_a_decode_node():
    def check():
        group = world.processes["router-0"].fleet.group(model.MODEL, needs_encoder=False)
        AdmissionController().check([Reservation(Tenant(), world.loop.time() + 0.2, 0, 10, 2)], group)

    async def scenario():
        check()
        chats = asyncio.gather(*(turn(world, Prompt(model.MODEL, [n] * 160, [])) for n in range(60)))
        await asyncio.sleep(0.06)
        with pytest.raises(RequestError, match="deadline"):
            check()
        await chats
        assert total(world, "decode", "local_prefills") == 60

    (world := World(0, [1, 1, 1], kv_cache_size=1000, chunk_tokens=64)).run(scenario())
