"""`make chaos`: needs root, for network namespaces. It ends by itself, and its traffic stays inside them."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos import faults
from chaos.fleet import HOSTS, LAYOUTS, Fleet, until
from chaos.traffic import Traffic
from support import tiny
from support.cluster import Cluster
from support.hosts import can_make_hosts, network

_SLACK = 30, 6, 1  # MiB, descriptors and pools by which the last footprint may exceed all those of the first half


async def play(fleet, options):
    rng, suffered, footprints = random.Random(options.seed), Counter(), []
    traffic, deck = Traffic(fleet, random.Random(options.seed), options.kinds), []
    await fleet.start(*fleet.nodes, *fleet.routers)
    await traffic.learn_answers()
    duties = Counter()
    changing = asyncio.create_task(fleet.change_duties(random.Random(options.seed), duties))
    for part in range(1, options.parts + 1):
        async with traffic.running():
            while not traffic.problems and (
                traffic.tally["right"] < options.requests * part / options.parts
                or suffered.total() < options.faults * part / options.parts
            ):
                await asyncio.sleep(rng.uniform(0.3, 1.5))
                deck = deck or rng.sample(faults.DECK, len(faults.DECK))
                suffered[(fault := deck.pop()).__name__] += 1
                if options.verbose:
                    print(time.strftime("%X"), fault.__name__, traffic.tally["right"], flush=True)
                await fault(fleet, rng)
                await fleet.complete()
            await until(fleet.steady_nodes_have_met, "the steady nodes to have pulled from each other")
        await faults.renew_host(fleet)
        await fleet.settle()
        footprints.append(fleet.footprint())
        print(f"after {traffic.tally['right']} answers, (MiB, descriptors, pools): {footprints[-1]}", flush=True)
    transports = await fleet.transports()
    async with traffic.running():
        await faults.restart_all(fleet)
    await fleet.settle()
    if not changing.cancel():
        changing.result()
    print(f"{duties.total()} times, a worker's duty was set: {dict(duties)}")
    print(f"{suffered.total()} faults: {dict(suffered)}, then a rolling restart of all. Transports: {transports}")
    print(f"{traffic.tally.total()} requests: {dict(traffic.tally)}. The slowest took {traffic.longest_s:.1f} s")
    print(f"{fleet.cluster.log().count('resuming a request')} times, a request was resumed")
    return traffic.problems + list(growth(footprints))


def growth(footprints):
    for role, last in footprints[-1].items():
        earlier = zip(*(each[role] for each in footprints[: len(footprints) // 2]), strict=True)
        for now, before, slack in zip(last, map(max, earlier), _SLACK, strict=True):
            if now > before + slack:
                yield f"the {role} grew from {before} to {now}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="right answers, at least")
    parser.add_argument("--faults", type=int, default=100, help="at least")
    parser.add_argument("--kinds", type=int, default=150, help="different requests")
    parser.add_argument("--parts", type=int, default=4, choices=range(2, 21), metavar="N", help="pauses to measure in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", default="torch", choices=["torch", "vllm"])
    parser.add_argument("--layout", default="mixed", choices=LAYOUTS)
    parser.add_argument("--transport", default="auto", choices=["auto", "tcp"])
    parser.add_argument("--verbose", action="store_true", help="name each fault, and print the cluster's log")
    options = parser.parse_args()
    if not can_make_hosts():
        parser.error("it needs root, unshare and ip")
    with (
        tempfile.TemporaryDirectory() as folder,
        network(*HOSTS) as hosts,
        Cluster(
            tiny.save_vlm(Path(folder)), prints_log=options.verbose, engine=options.engine, hosts=hosts, patient=False
        ) as cluster,
        hosts["front"].entered(),
    ):
        problems = asyncio.run(play(Fleet(cluster, hosts, options.transport, options.layout), options))
        problems += ["a process logged a traceback; see --verbose"] * ("Traceback" in cluster.log())
    print(*problems or ["No wrong answer, no hang, no failure and no leak."], sep="\n")
    return bool(problems)


sys.exit(main())
