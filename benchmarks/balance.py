"""`make bench-balance`: with each of two cores as a device, automatic balance against fixed layouts and vLLM.

It then checks the rates that `triptych plan` predicts for two of those layouts.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

import httpx
import msgspec
from startup import MODEL, serving
from versus import vllm

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.rpc.address import reserve_port
from common.scheduling.traffic import Targets
from triptych.bench.client import Client
from triptych.bench.goodput import sweep
from triptych.bench.inputs import Inputs
from triptych.bench.open_loop import offer, traced_send
from triptych.bench.plan import Sweep
from triptych.bench.run import added_tokens
from triptych.bench.trace import TracedRequest
from triptych.bench.workloads import warm_up

TARGETS = Targets(ttft_s=4, media_ttft_s=15, gap_s=0.2)
_CHAT, _PHOTO, _LONG = TracedRequest(60, 48), TracedRequest(16, 32, images=1), TracedRequest(500, 32)
PHASES = {  # what the requests are in turn
    "text": [_CHAT],
    "photos": [_CHAT] * 4 + [_PHOTO],
    "long prompts": [_CHAT] * 2 + [_LONG],
}
LAYOUTS = {  # the command on each core
    "automatic": (["device"], ["device"]),
    "colocated": (["device", "--duty=both"], ["device", "--duty=both"]),
    "E+PD": (["encode"], ["worker"]),
    "EP+D": (["device", "--duty=prefill"], ["decode"]),
}
_PLANNED = "colocated", "E+PD"
_RUNG, _MOST_RUNGS = 1.1, 5
_WARMING_RATE, _WARMING_S = 1, 10
_TRIPTYCH = [sys.executable, "-m", "triptych"]


def one_tile_model(folder):
    """A photo of 13 tiles would take a slow core half a minute, and a run would see only a few."""
    source = fetch_checkpoint(KvSettings(model=MODEL), weights=True).folder
    for path in Path(source).iterdir():
        if path.name == "preprocessor_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
        else:
            (folder / path.name).symlink_to(path)
    return str(folder)


@contextmanager
def cluster(model, commands, log):
    with ExitStack() as stack:
        flags = [f"--target-{name.replace('_', '-')}={value}" for name, value in vars(TARGETS).items()]
        for core, command in zip(sorted(os.sched_getaffinity(0)), commands, strict=False):
            ports = {"--port": reserve_port()} | ({"--encode-port": reserve_port()} if "device" in command else {})
            own = [*command, f"--model={model}", *(f"{flag}={port}" for flag, port in ports.items())]
            node = stack.enter_context(subprocess.Popen(["taskset", "-c", str(core), *_TRIPTYCH, *own], stderr=log))
            stack.callback(node.terminate)
            flags += [f"--node=127.0.0.1:{port}" for port in ports.values()]
        yield stack.enter_context(serving([*_TRIPTYCH, "router", f"--model={model}", *flags], log=log, model=model)).url


@asynccontextmanager
async def warm_client(url, model, inputs):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        await asyncio.sleep(5)  # until every node has loaded
        await warm_up(client := Client(http, model, added_tokens(model)), inputs, with_images=True)
        yield client


async def shifting_traffic(url, model, rates, duration_s, drains=False):
    """The share of each phase's requests that were on target. If it `drains`, each phase begins on an idle server."""
    inputs, rng, phases, outcomes = Inputs(1), random.Random(1), [], []
    for index, (kinds, rate) in enumerate(zip(PHASES.values(), rates, strict=True)):
        start_s = 0 if drains else index * duration_s
        times_s = sorted(start_s + rng.uniform(0, duration_s) for _ in range(round(rate * duration_s)))
        phases.append([traced_send(kinds[number % len(kinds)], at_s, inputs, 0) for number, at_s in enumerate(times_s)])
    async with warm_client(url, model, inputs) as client:
        for sends in phases if drains else [list(chain(*phases))]:
            outcomes += await offer(client, sends, TARGETS)
    are_good = (each.is_good for each in outcomes)
    return [fmean(islice(are_good, len(sends))) for sends in phases]


def predicted_rates(url, phase, folder, label):
    """What `triptych plan` says that each kind of layout sustains of that phase's mix."""
    (path := folder / f"{phase}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(PHASES[phase]))
    command = [*_TRIPTYCH, "plan", f"--url={url}", f"--traffic={path}", "--rate=1", "--devices=2", "--json"]
    plan = json.loads(subprocess.check_output(command))
    (folder / f"plan {label}, {phase}.json").write_text(json.dumps(plan, indent=2))
    return {each["kind"]: each["given"]["rate"] for each in plan["layouts"]}


def rates_for_host(model, load, folder):
    """A fixed rate would be light for every layout on one processor, and too much for all on another."""
    with (folder / "rates.log").open("w") as log, cluster(model, LAYOUTS["colocated"], log) as url:
        asyncio.run(shifting_traffic(url, model, [_WARMING_RATE] * len(PHASES), _WARMING_S))
        return [load * max(predicted_rates(url, phase, folder, "first").values()) for phase in PHASES]


async def sweep_around(url, model, rate, trace, duration_s):
    """From that rate up or down, until one has passed and one has failed."""
    points = []
    async with warm_client(url, model, inputs := Inputs(2)) as client:
        while len({point.passes for point in points}) < 2 and len(points) < _MOST_RUNGS:
            points += await sweep(client, inputs, Sweep([rate], duration_s=duration_s, targets=TARGETS, trace=trace))
            rate *= _RUNG if points[-1].passes else 1 / _RUNG
    return points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=Path("build/balance"), help="folder for logs and plans")
    parser.add_argument("--seconds", type=float, default=60, help="of each phase")
    parser.add_argument("--load", type=float, default=0.8, help="share of each phase's best predicted rate")
    parser.add_argument("--rates", type=float, nargs=len(PHASES), help="of the phases, in place of --load")
    # Photos may queue for 15 s, so in a short run a rate passes that no encoder could keep up with.
    parser.add_argument("--sweep-seconds", type=float, default=150, help="at each rate; 0 leaves the plan's check out")
    parser.add_argument("--only", nargs="+", default=[*LAYOUTS, "vLLM"], choices=[*LAYOUTS, "vLLM"])
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster without bfloat16 instructions")
    options = parser.parse_args()
    options.into.mkdir(parents=True, exist_ok=True)
    checks = []
    with tempfile.TemporaryDirectory() as folder:
        model = one_tile_model(Path(folder))
        rates = options.rates or rates_for_host(model, options.load, options.into)
        titles = (f"{name}, {rate:.3g} requests/s" for name, rate in zip(PHASES, rates, strict=True))
        print(f"{TARGETS}\n| Layout |", " | ".join(titles), "|\n" + "|---" * (1 + len(PHASES)) + "|", flush=True)
        for name in options.only:
            with (options.into / f"{name}.log").open("w") as log, ExitStack() as stack:
                if name == "vLLM":
                    url = stack.enter_context(serving(*vllm(options.vllm_dtype, model, model), log, model)).url
                else:
                    url = stack.enter_context(cluster(model, LAYOUTS[name], log))
                shares = asyncio.run(shifting_traffic(url, model, rates, options.seconds, drains=name != "automatic"))
                print(f"| {name} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True)
                if name in _PLANNED and options.sweep_seconds:
                    rate = predicted_rates(url, "photos", options.into, name)[name]
                    points = asyncio.run(sweep_around(url, model, rate, PHASES["photos"], options.sweep_seconds))
                    checks.append((name, rate, points))
    for name, rate, points in checks:
        print(f"{name}: predicted {rate:.3g} requests/s of the photo phase's mix")
        for point in points:
            counts = f"{point.good} of {point.sent} on target, and {point.good_photos} of {point.photos} photos"
            print(f"  {point.rate:.3g}: {counts}: {'passes' if point.passes else 'fails'}")


if __name__ == "__main__":
    main()
