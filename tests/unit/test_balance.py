"""Automatic balance: its pure parts, then whole fleets in the simulation."""

import asyncio
import random
from dataclasses import replace

import pytest

from common.node.traffic_board import TrafficBoard
from common.rpc.protocol import Assign, Assignment, Offered
from common.scheduling.duty import Duty, DutyChoice
from common.scheduling.step_cost import CostMeter, StepCost
from common.scheduling.traffic import RequestClass, Targets, merged, total_rate
from router.balance.capacity import CapacityModel, Costs
from router.balance.layout import ENCODE, EVERYTHING, Device, Job, assign, describe, identical_devices, layout_of
from router.balance.meter import TICK_S, TrafficMeter
from router.balance.pins import set_duty
from router.balance.policy import decide
from router.balance.search import Kind, best_of_kind, best_option, fewest_devices, is_regular, split_of
from router.request import Prompt
from simulation import model
from simulation.balance import fixed_layouts
from simulation.devices import PIECE_ROWS, DeviceWorld, new_piece
from simulation.shifts import MODELS, PHASES, TARGETS, Phase, capacity, phase_at, play
from simulation.world import World

seeds = pytest.mark.parametrize("seed", range(10))
TOWER_HEAVY = MODELS["tower-heavy"]
CHAT, PHOTO = RequestClass(1, False, 0, 0, 300, 300, 100), RequestClass(1, True, 1024, 4, 1124, 1124, 60)
WORKER = Job(False, Duty.BOTH)


def having(jobs):
    return [replace(device, job=job) for device, job in zip(identical_devices(len(jobs)), jobs, strict=True)]


@seeds
def test_a_cost_is_found_from_noisy_steps_and_follows_a_change(seed):
    rng, meter = random.Random(seed), CostMeter()
    for size, elapsed_s in ((1, 0.5), (1, 0.0202), (8, 0.0216)):  # the first step is slow
        meter.record(size, elapsed_s)
    for unit_s in (0.0002, 0.0006):
        for _ in range(500):
            size = rng.choice([1, 2, 3, rng.randint(40, 60)])
            meter.record(size, (0.02 + unit_s * size) * rng.uniform(0.9, 1.1))
        assert meter.cost.seconds(100) == pytest.approx(0.02 + 100 * unit_s, rel=0.08)


@pytest.mark.parametrize("name", MODELS)
def test_what_streams_cost_after_chats_gives_what_they_would_after_videos(name):
    async def scenario():
        await play(world, [phase_at("text", 0.3, MODELS[name], 2, 10)])
        return world.processes["router-0"].balancer.measurements()[0].costs

    measured = (world := DeviceWorld(MODELS[name], 2, TARGETS)).run(scenario())
    stated = capacity(MODELS[name], Phase("video", 1, 0))
    assert measured.stream.unit_s < 0.6 * stated.costs.stream.unit_s
    predicted = CapacityModel(measured, stated.traffic, TARGETS).costs
    assert predicted.stream.unit_s == pytest.approx(stated.costs.stream.unit_s, rel=0.2)


def test_a_shorter_context_saves_no_more_than_its_share_of_a_streams_cost():
    assert StepCost(0.01, 0.004, 8, 4000, 1).with_context(1000).unit_s == pytest.approx(0.001)


def test_one_long_stream_does_not_pass_for_slow_weights():
    (meter := CostMeter()).kv_token_share = 1e-4
    for size, context in [(1, 0), (8, 0), *[(1, 20_000)] * 100]:
        meter.record(size, 0.01 + size * (0.0002 + 1e-6 * context), context)
    assert meter.cost.fixed_s == pytest.approx(0.01, rel=0.05)
    assert meter.cost.with_context(20_000).seconds(4) == pytest.approx(0.0908, rel=0.05)


def metered(meter, rng, rates, duration_s):
    for _ in range(round(duration_s / TICK_S)):
        for request, rate in rates.items():
            at_s = 0
            while (at_s := at_s + rng.expovariate(rate)) < TICK_S:
                meter.add(request)
        meter.tick()
    return {each.has_media: each.rate for each in meter.present}


@seeds
def test_the_meter_averages_steady_traffic_and_forgets_it_soon_after_a_shift(seed):
    rng, meter = random.Random(seed), TrafficMeter()
    assert metered(meter, rng, {CHAT: 40}, 90) == {False: pytest.approx(40, rel=0.08)}
    shifted = metered(meter, rng, {CHAT: 2, PHOTO: 8}, 3)
    assert shifted[True] == pytest.approx(8, rel=0.5) and shifted.get(False, 0) < 6
    assert total_rate(meter.recent.traffic) == pytest.approx(39, rel=0.08)
    assert metered(meter, rng, {}, 61) == {} and total_rate(meter.recent.traffic) == pytest.approx(39, rel=0.08)
    metered(meter, rng, {}, 600)
    assert meter.recent.traffic == []


def test_routers_that_were_busy_one_after_the_other_do_not_add_their_rates():
    rng, meters, board = random.Random(0), (TrafficMeter(), TrafficMeter()), TrafficBoard()
    for busy in meters:
        for meter in meters:
            metered(meter, rng, {CHAT: 40} if meter is busy else {}, 30)
    for router, meter in zip((b"a", b"b"), meters, strict=True):
        pooled = board.post(router, Offered(meter.present, meter.recent), 0)
    assert total_rate(pooled.recent.traffic) == pytest.approx(40, rel=0.08)


def test_the_model_gives_a_single_queues_known_waits():
    """M/D/1 at half load, by Erlang's formula: 82.4% wait at most one service time, and 94.7% two."""
    costs = Costs(1, StepCost(0, 1e-9, 256), StepCost(1e-9, 0), 0, 256, 10**6)
    for target_s, share in ((2, 0.824), (3, 0.947)):
        one_queue = CapacityModel(costs, [RequestClass(0.5, True, 1, 1, 1, 1, 1)], Targets(1, target_s, 1))
        assert one_queue.attainment({ENCODE: 1, WORKER: 1}) == pytest.approx(share, abs=0.02)
        assert one_queue.attainment({ENCODE: 1, WORKER: 1}, 2) == one_queue.attainment({WORKER: 9}) == 0


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("phase", PHASES)
def test_the_search_finds_the_best_of_all_layouts_and_more_devices_sustain_more(name, phase):
    predicted, devices = capacity(MODELS[name], Phase(phase, 1, 0)), identical_devices(8)
    best = max(predicted.headroom(layout_of(devices, jobs)) for jobs in fixed_layouts(8))
    assert max(best_of_kind(predicted, devices, kind).headroom for kind in Kind) == pytest.approx(best, rel=0.02)
    headrooms = [best_option(predicted, identical_devices(count)).headroom for count in (2, 4, 8, 64)]
    assert headrooms == sorted(headrooms) and headrooms[-1] > 7 * best
    needed = fewest_devices(lambda count: best_option(predicted, identical_devices(count)).headroom, 0.9 * best)
    assert needed in (7, 8)


@seeds
def test_a_new_split_moves_as_few_devices_as_it_can(seed):
    rng = random.Random(seed)
    before, after = rng.sample(list(fixed_layouts(8)), 2)
    devices = having(rng.sample(before, 8))
    counts = {duty: sum(job.duty is duty for job in after) for duty in Duty}
    split = split_of(Kind.E_P_D, [counts[Duty.STANDBY], counts[Duty.PREFILL], counts[Duty.DECODE]])
    jobs = assign(devices, split._replace(both=counts[Duty.BOTH]))
    kept = sum(min(counts[duty], sum(job.duty is duty for job in before)) for duty in Duty)
    assert sum(job.duty is device.job.duty for job, device in zip(jobs, devices, strict=True)) == kept
    assert is_regular(devices) and sorted(job.duty for job in jobs) == sorted(job.duty for job in after)


def test_stages_stay_together_until_separating_pays_and_join_again_when_it_is_calm():
    light, heavy = (capacity(TOWER_HEAVY, Phase("photos", rate, 0)) for rate in (0.02, 7))
    assert decide(light, identical_devices(8), []) is None
    assert decide(capacity(TOWER_HEAVY, Phase("text", 500, 0)), identical_devices(8), []) is None
    change = decide(heavy, identical_devices(8), [])
    assert EVERYTHING not in change.jobs and "7 requests/s arrived, 70% with media" in change.reason
    apart = having(change.jobs)
    assert decide(heavy, apart, []) is None and decide(light, apart, [10]) is None
    assert decide(light, apart, [40]).jobs == decide(None, apart, [40]).jobs == [EVERYTHING] * 8


def test_an_overload_of_text_is_no_reason_to_separate_for_a_small_predicted_gain():
    costs = Costs(0.013, StepCost(0.015, 0.001, 256), StepCost(0.03, 0.001, 23), 0, 256, 10**5, is_cpu=True)
    burst = CapacityModel(costs, [RequestClass(34, False, 0, 0, 60, 60, 48)], Targets(4, 15, 0.2))
    devices = identical_devices(2)
    assert 1.05 < best_option(burst, devices).headroom / burst.headroom({EVERYTHING: 2}) < 1.2
    assert decide(burst, devices, []) is None


def test_traffic_that_swings_every_second_changes_the_layout_only_a_few_times_a_minute():
    swings = [capacity(TOWER_HEAVY, Phase(*each, 0)) for each in (("video", 2), ("text", 100))]
    devices, changes_s = identical_devices(8), []
    for now_s in range(300):
        if change := decide(swings[now_s % 2], devices, [now_s - at_s for at_s in changes_s if now_s - at_s < 60]):
            devices = having(change.jobs)
            changes_s.append(now_s)
    assert 5 < len(changes_s) <= 5 * 6


def test_dedicated_encoders_and_pinned_workers_count_and_stay():
    video = capacity(TOWER_HEAVY, Phase("video", 2, 0))
    encoders = [Device(f"e{number}", ENCODE, is_free=False) for number in range(9)]
    pinned = Device("pinned", Job(False, Duty.DECODE), has_encoder=False, is_free=False)
    devices = [*encoders, pinned, *identical_devices(2)]
    option = best_option(video, devices)
    assert option.jobs[:10] == [ENCODE] * 9 + [pinned.job] and option.headroom > 1
    assert best_option(video, [pinned, *identical_devices(2)]).headroom < 0.4
    bare = best_option(video, [*encoders[:1], *identical_devices(4, has_encoder=False)])
    assert bare.layout[ENCODE] == 1 and sum(bare.layout.values()) == 5


def test_a_target_that_no_fleet_can_meet_does_not_hide_the_others():
    stated = capacity(TOWER_HEAVY, Phase("photos", 1, 0))
    hopeless = Targets(4, 0.01, 0.1)
    assert best_option(CapacityModel(stated.costs, stated.traffic, hopeless), identical_devices(8)).headroom == 0
    lenient = CapacityModel(stated.costs, stated.traffic, hopeless, lenient_for=8)
    assert best_option(lenient, identical_devices(8)).kind is not Kind.COLOCATED


def test_a_tighter_target_never_asks_for_fewer_devices():
    stated = capacity(TOWER_HEAVY, Phase("video", 0.1, 0))

    def needed(media_ttft_s):
        lenient = CapacityModel(stated.costs, stated.traffic, Targets(4, media_ttft_s, 0.1), lenient_for=4096)
        return fewest_devices(lambda count: best_option(lenient, identical_devices(count)).headroom)

    counts = [needed(target_s) for target_s in (10, 3, 1.5, 1, 0.8, 0.7, 0.1)]
    assert counts == sorted(counts) and counts[0] < counts[-1]


def test_a_backlog_draws_devices_to_its_stage():
    stated = capacity(MODELS["decoder-heavy"], Phase("photos", 1, 0))
    encoders = []
    for backlog in ((0, 0), (0.3, 0)):
        queued = CapacityModel(stated.costs, merged(stated.traffic), TARGETS, backlog)
        encoders.append(best_of_kind(queued, identical_devices(64), Kind.E_PD).layout[ENCODE])
    assert encoders[1] > encoders[0] + 1


def layouts(world):
    alive = (world.processes[name] for name in world.routers if not world.processes[name].is_dead)
    return {each["layout"] for router in alive for each in router.balancer.describe()}


def test_a_fleet_follows_a_shift_at_once_and_beats_staying_as_it_was():
    phases = [Phase("text", 20, 4), phase_at("photos", 0.7, TOWER_HEAVY, 4, 30)]
    tally = (world := DeviceWorld(TOWER_HEAVY, 4, TARGETS)).run(play(world, phases))
    (_, _, first), *changes = tally.layouts
    assert first == "4EPD" and changes and all(name == "photos" and at_s < 10 for name, at_s, _ in changes)
    fixed = (world := DeviceWorld(TOWER_HEAVY, 4, TARGETS, [EVERYTHING] * 4)).run(play(world, phases[1:]))
    assert tally.missed["photos"] < 0.1 * tally.sent["photos"] and fixed.missed.total() > 0.5 * fixed.sent.total()


def test_a_few_photos_among_streams_stall_only_those_of_one_device():
    async def scenario():
        chats = asyncio.ensure_future(play(world, [Phase("text", 16, 10)]))
        await asyncio.sleep(5)
        await play(world, [Phase("photos", 1, 4)])
        return await chats

    tally = (world := DeviceWorld(MODELS["decoder-heavy"], 4, TARGETS, [EVERYTHING] * 4)).run(scenario())
    assert sum(bool(world.processes[f"encode-{number}"].server.counters["steps"]) for number in range(4)) == 1
    assert 0 < tally.missed.total() < 0.3 * tally.sent.total()


@pytest.mark.parametrize(("due_s", "encoders"), [(None, 1), (60, 4)])
def test_media_with_a_deadline_does_not_queue_to_spare_streams(due_s, encoders):
    async def scenario():
        chats, rng = asyncio.ensure_future(play(world, [Phase("text", 16, 4)])), random.Random(0)
        await asyncio.sleep(3)
        pieces = [(1 + index * PIECE_ROWS, new_piece(rng)) for index in range(4)]
        await world.spawn("router-0", world.ask(Prompt(model.MODEL, [1] * 1100, pieces), 1, [], due_s=due_s))
        await chats

    (world := DeviceWorld(MODELS["decoder-heavy"], 4, TARGETS, [EVERYTHING] * 4)).run(scenario())
    assert sum(bool(world.processes[f"encode-{number}"].server.counters["steps"]) for number in range(4)) == encoders


def test_it_goes_on_without_its_leader_its_board_and_its_last_worker_on_duty(caplog):
    caplog.set_level("INFO", "router.balance")

    async def scenario():
        await play(world, [Phase("photos", 3, 6)])
        assert len(before := layouts(world)) == 1 and before != {"4EPD"}
        (leader,) = {line.split()[1].rstrip(":") for line in world.log if "now runs as" in line}
        workers = {name: world.processes[name].server for name in world.nodes if "worker" in name}
        decoding = {name for name, server in workers.items() if server._assignment.duty.decodes}
        for name in {leader, min(workers, key=lambda name: workers[name]._id), *decoding}:
            world.kill(name)
        tally = await play(world, [Phase("text", 10, 8)], seed=1)
        (after,) = layouts(world)
        assert "D" in after and not [at_s for _, at_s in tally.misses if at_s > 3]
        assert any("now runs as" in line and leader not in line for line in world.log)

    (world := DeviceWorld(TOWER_HEAVY, 4, TARGETS)).run(scenario())


def test_every_router_knows_the_devices_that_all_routers_traffic_needs():
    async def needed():
        return [await world.spawn(name, world.processes[name].balancer.devices_needed()) for name in world.routers]

    async def scenario():
        assert await needed() == [{model.MODEL: 1}] * 2
        await play(world, [Phase("photos", 1.5, 20)])
        return await needed()

    first, second = (world := DeviceWorld(TOWER_HEAVY, 6, TARGETS)).run(scenario())
    stated = capacity(TOWER_HEAVY, Phase("photos", 1.5, 0))
    expected = fewest_devices(lambda count: best_option(stated, identical_devices(count)).headroom, 1.25)
    assert first == second and abs(first[model.MODEL] - expected) <= 1 and expected > 1


def test_a_target_that_only_more_devices_could_meet_asks_for_them():
    async def scenario():
        await play(world, [Phase("video", 0.3, 20)])
        return await world.spawn("router-0", world.processes["router-0"].balancer.devices_needed())

    targets = Targets(4, 1.5, 1)  # a video takes one encoder 3.3 s
    needed = (world := DeviceWorld(TOWER_HEAVY, 1, targets)).run(scenario())
    assert needed[model.MODEL] >= 4


def test_a_pin_holds_against_the_fleet_until_it_is_released():
    async def scenario():
        fleet, server = world.processes["router-0"].fleet, world.processes["worker-0"].server
        await world.spawn("router-0", set_duty(fleet, server._id, DutyChoice.STANDBY))
        await play(world, [Phase("text", 40, 5)])
        assert not server.counters["steps"] and layouts(world) == {"1E+2EPD"}
        server._assign(Assign(Assignment(Duty.BOTH), by_operator=False))
        assert server._assignment.duty is Duty.STANDBY
        await world.spawn("router-0", set_duty(fleet, server._id, DutyChoice.AUTO))
        await play(world, [Phase("text", 40, 2)], seed=1)
        assert server.counters["steps"] and layouts(world) == {describe({EVERYTHING: 3})}

    (world := DeviceWorld(TOWER_HEAVY, 3, TARGETS)).run(scenario())


def test_workers_that_swap_duties_with_full_pools_do_not_wait_for_each_other():
    async def pin(*choices):
        fleet = world.processes["router-0"].fleet
        for number, choice in enumerate(choices):
            id_ = world.processes[f"worker-{number}"].server._id
            await world.spawn("router-0", set_duty(fleet, id_, DutyChoice(choice)))

    def ask(content):
        prompt = Prompt(model.MODEL, [content] * 170, [(0, model.piece(0, 5))])
        return prompt, world.spawn("router-0", world.ask(prompt, 5, []))

    async def scenario():
        world.processes["encode-0"].freeze()  # so that both prompts are computed at once
        requests = [ask(1)]
        await asyncio.sleep(0.1)
        await pin("decode", "prefill")
        requests.append(ask(2))
        await asyncio.sleep(0.1)
        world.processes["encode-0"].thaw()
        async with asyncio.timeout(20):
            for prompt, answer in requests:
                assert await answer == model.answer(prompt, 5)
        assert sum(world.processes[f"worker-{number}"].server.counters["preemptions"] for number in (0, 1)) == 1

    (world := World(0, [1, 0, 0], ["prefill", "decode"], kv_cache_size=14, chunk_tokens=16)).run(scenario())
