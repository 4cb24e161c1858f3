"""`make simulate-balance`: a fleet that follows its traffic, against fixed layouts and colocated replicas.

A fixed layout gets each phase on an idle fleet, which favours it.
"""

import argparse
import gc
import multiprocessing
from functools import partial
from itertools import product

from router.balance.layout import assign, describe, identical_devices, layout_of, together
from router.balance.search import Kind, best_of_kind, split_of
from simulation.devices import DeviceWorld
from simulation.shifts import MODELS, PHASES, TARGETS, capacity, phase_at, play

_POOLS = {Kind.COLOCATED: 1, Kind.E_PD: 2, Kind.EP_D: 2, Kind.E_P_D: 3}
_GRID = 8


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


def misses_more(costs, seed, phases, most_misses, jobs):
    """Whether it misses more over all phases. It gets those first in which it is likeliest to."""
    layout = layout_of(identical_devices(len(jobs)), jobs)
    for phase in sorted(phases, key=lambda each: _hardship(capacity(costs, each), layout), reverse=True):
        most_misses -= run(costs, len(jobs), seed, [phase], jobs, most_misses=most_misses).missed.total()
        if most_misses < 0:
            return True
    return False


def _hardship(model, layout):
    return model.rate * (1 - min(1, model.headroom(layout)))


def _call(work):
    return work()


def compare(pool, model, count, options):
    costs, devices = MODELS[model], identical_devices(count)
    phases = [phase_at(each, options.load, costs, count, options.seconds) for each in PHASES]
    once, likely = partial(run, costs, count, options.seed), {}
    for phase in phases:
        found = (best_of_kind(capacity(costs, phase), devices, kind) for kind in Kind)
        likely[phase] = [each.jobs for each in sorted(found, key=lambda each: -each.headroom)[: options.rivals]]
    works = [partial(once, phases)]
    works += [partial(once, [phase], jobs) for phase in phases for jobs in likely[phase]]
    works += [partial(once, [phase], together(devices), True) for phase in phases if options.rivals]
    automatic, *others = pool.map(_call, works, 1)
    print(f"\n{model}, {count} devices: {costs}\n{TARGETS}")
    print("| Phase | Requests/s | Automatic | Its layouts | Best fixed | Replicas |\n" + "|---" * 6 + "|")
    for index, phase in enumerate(phases):
        sent, rivals = automatic.sent[phase.name], others[index * options.rivals :][: options.rivals]
        layouts = ", ".join(
            f"{layout} at {at_s:.1f} s" for each, at_s, layout in automatic.layouts if each == phase.name
        )
        cells = [
            phase.name,
            f"{sent / phase.duration_s:.1f}",
            f"{1 - automatic.missed[phase.name] / sent:.1%}",
            layouts,
        ]
        if rivals:
            missed, best = min(
                (each.missed.total(), name(jobs)) for each, jobs in zip(rivals, likely[phase], strict=True)
            )
            cells += [
                f"{1 - missed / sent:.1%} as {best}",
                f"{1 - others[index - len(phases)].missed.total() / sent:.1%}",
            ]
        print("|", " | ".join(cells), "|", flush=True)
    missed = automatic.missed.total()
    print(f"Automatic: {missed} of {automatic.sent.total()} missed.", flush=True)
    if options.rivals:
        layouts = {name(jobs): jobs for jobs in (*fixed_layouts(count), *(j for each in likely.values() for j in each))}
        verdicts = pool.map(partial(misses_more, costs, options.seed, phases, missed), layouts.values(), 1)
        better = [each for each, is_worse in zip(layouts, verdicts, strict=True) if not is_worse]
        print(f"Replicas: {sum(each.missed.total() for each in others[-len(phases) :])} missed.")
        print(f"Of {len(layouts)} fixed layouts, these missed no more over all phases: {better or 'none'}", flush=True)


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
