"""`make simulate-balance`: a fleet that follows its traffic, against fixed layouts and colocated replicas.

A fixed layout gets each phase on an idle fleet, which favours it. The start of the next phase follows, since that
disturbs the last streams of any layout.
"""

import argparse
import gc
import multiprocessing
from functools import partial
from itertools import chain, product

from router.balance.layout import assign, describe, identical_devices, layout_of, together
from router.balance.search import Kind, best_of_kind, split_of
from simulation.devices import DeviceWorld
from simulation.shifts import MODELS, PHASES, TARGETS, capacity, phase_at, play

_POOLS = {Kind.COLOCATED: 1, Kind.E_PD: 2, Kind.EP_D: 2, Kind.E_P_D: 3}
_GRID = 8
_NEAR_SHIFT_S = 10


def fixed_layouts(count):
    """All of them for 8 devices. For more, those in eighths of the fleet."""
    stride, devices = max(1, count // _GRID), identical_devices(count)
    for kind, pools in _POOLS.items():
        for sizes in product(range(stride, count, stride), repeat=pools - 1):
            if sum(sizes) < count:
                yield assign(devices, split_of(kind, [*sizes, count - sum(sizes)]))


def name(jobs):
    return describe(layout_of(identical_devices(len(jobs)), jobs))


def run(costs, count, seed, phases, jobs=None, replicas=False, most_misses=float("inf")):
    world = DeviceWorld(costs, count, TARGETS, jobs, replicas)
    return world.run(play(world, phases, seed, most_misses))


def misses_more(costs, seed, phases, most_misses, jobs, replicas=False):
    """Whether it misses more over all phases. It gets those first in which it is likeliest to."""
    layout = layout_of(identical_devices(len(jobs)), jobs)
    for phase in sorted(phases, key=lambda each: _hardship(capacity(costs, each), layout), reverse=True):
        most_misses -= run(costs, len(jobs), seed, [phase], jobs, replicas, most_misses).missed.total()
        if most_misses < 0:
            return True
    return False


def _hardship(model, layout):
    return model.rate * (1 - min(1, model.headroom(layout)))


def phase_misses(costs, count, seed, phases, index, jobs, replicas=False):
    phase, following = phases[index], [each._replace(duration_s=_NEAR_SHIFT_S) for each in phases[index + 1 :][:1]]
    return run(costs, count, seed, [phase, *following], jobs, replicas).missed[phase.name]


def likely_layouts(costs, phase, count):
    """The best of each kind by the queueing model, the best first."""
    found = (best_of_kind(capacity(costs, phase), identical_devices(count), kind) for kind in Kind)
    return [each.jobs for each in sorted(found, key=lambda each: -each.headroom)]


def automatic_cells(tally, phase):
    sent, late_s = tally.sent[phase.name], phase.duration_s - _NEAR_SHIFT_S
    misses_s = [at_s for each, at_s in tally.misses if each == phase.name]
    layouts = [f"{layout} at {at_s:.1f} s" for each, at_s, layout in tally.layouts if each == phase.name]
    late = f"{sum(at_s > late_s for at_s in misses_s)} of {len(misses_s)}"
    return [phase.name, f"{sent / phase.duration_s:.1f}", f"{1 - len(misses_s) / sent:.1%}", late, ", ".join(layouts)]


def compare(pool, model, count, options):
    costs, colocated = MODELS[model], together(identical_devices(count))
    phases = [phase_at(each, options.load, costs, count, options.seconds) for each in PHASES]
    likely = [likely_layouts(costs, phase, count) for phase in phases]
    automatic = pool.apply_async(run, (costs, count, options.seed, phases))
    start = partial(pool.apply_async, partial(phase_misses, costs, count, options.seed, phases))
    rivals = [
        {name(jobs): start((index, jobs)) for jobs in each[: options.rivals]} for index, each in enumerate(likely)
    ]
    replicas = [start((index, colocated, True)) for index in range(len(phases)) if options.rivals]
    tally = automatic.get()
    print(f"\n{model}, {count} devices: {costs}\n{TARGETS}")
    print(f"| Phase | Requests/s | Automatic | Misses in the last {_NEAR_SHIFT_S} s | Its layouts | Fixed | Replicas |")
    print("|---" * 7 + "|")
    for index, phase in enumerate(phases):
        cells, sent = automatic_cells(tally, phase), tally.sent[phase.name]
        if options.rivals:
            ranked = sorted((each.get(), layout) for layout, each in rivals[index].items())
            cells.append(", ".join(f"{1 - missed / sent:.1%} as {layout}" for missed, layout in ranked))
            cells.append(f"{1 - replicas[index].get() / sent:.1%}")
        print("|", " | ".join(cells), "|", flush=True)
    missed = tally.missed.total()
    print(f"Automatic: {missed} of {tally.sent.total()} missed.", flush=True)
    replicas_lose = pool.apply_async(misses_more, (costs, options.seed, phases, missed, colocated, True))
    layouts = {name(jobs): jobs for jobs in chain(*likely, fixed_layouts(count))}
    verdicts = pool.map(partial(misses_more, costs, options.seed, phases, missed), layouts.values(), 1)
    better = [each for each, is_worse in zip(layouts, verdicts, strict=True) if not is_worse]
    print(f"Of {len(layouts)} fixed layouts, these missed no more over all phases: {better or 'none'}")
    print(f"Replicas missed {'more' if replicas_lose.get() else 'no more'}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=int, default=120, help="of each phase")
    parser.add_argument(
        "--load", type=float, default=0.8, help="share of the rate that each phase's best layout sustains"
    )
    parser.add_argument("--rivals", type=int, default=2, choices=range(5), help="kinds of layout to try in each phase")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    gc.freeze()  # or every full collection would walk all of torch
    gc.set_threshold(50_000)
    with multiprocessing.get_context("fork").Pool() as pool:
        for count, model in product(options.devices, options.model):
            compare(pool, model, count, options)


if __name__ == "__main__":
    main()
