"""`make simulate`: runs many seeds, or replays one with its log."""

import argparse
import gc
import multiprocessing
import sys
import traceback
from collections import Counter

from simulation.schedule import Schedule


def attempt(seed):
    try:
        return seed, Schedule(seed).run(), None
    except Exception:
        return seed, Counter(failed=1), traceback.format_exc(limit=-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many seeds")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        schedule = Schedule(options.replay)
        try:
            print(dict(schedule.run()))
        finally:
            print(*schedule.world.log, sep="\n")
        return 0
    total = Counter()
    gc.freeze()  # or every full collection would walk all of torch
    gc.set_threshold(50_000)
    with multiprocessing.get_context("fork").Pool() as pool:
        for seed, tally, failure in pool.imap(attempt, range(options.first, options.first + options.count), 10):
            total += tally
            if failure:
                print(f'{failure}Replay it with: make simulate ARGS="--replay {seed}"\n')
    print(", ".join(f"{count} {name}" for name, count in total.items()))
    return total["failed"] > 0


sys.exit(main())
