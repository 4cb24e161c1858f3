"""The `triptych plan` command."""

import math
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console

from common.rpc.protocol import STATUS_DELAY_S
from common.scheduling.traffic import Targets, Traffic, merged, total_rate
from router.balance.capacity import CapacityModel
from router.balance.measurements import Measurements
from router.balance.search import MOST_DEVICES
from triptych.bench.inputs import BenchError
from triptych.bench.outputs import check_outputs
from triptych.bench.trace import rate_of, read_trace, span_s
from triptych.client import TriptychError
from triptych.options import fail
from triptych.planner import report
from triptych.planner.from_trace import traffic_of
from triptych.planner.sizing import candidates
from triptych.terminal.remote import DEFAULT_URL, Key, Remote, Url, printable


def _positive(help_: str, default: str) -> Any:
    return typer.Option(min=1e-6, max=1e7, help=help_, show_default=default)


def plan(
    rate: Annotated[float | None, _positive("Requests per second.", "the traffic's")] = None,
    traffic: Annotated[
        Path | None, typer.Option(dir_okay=False, help="JSONL file of requests.", show_default="the cluster's recent")
    ] = None,
    target_ttft_s: Annotated[float | None, _positive("Time to the first token.", "the router's")] = None,
    target_media_ttft_s: Annotated[float | None, _positive("The same with media.", "the router's")] = None,
    target_gap_s: Annotated[float | None, _positive("Longest gap between tokens.", "the router's")] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, max=MOST_DEVICES, help="Also compare the layouts on so many devices.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="One of several, as NAME or NAME@REVISION.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw it: a .png, .svg or .pdf file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of words.")] = False,
    url: Url = DEFAULT_URL,
    api_key: Key = None,
) -> None:
    """Predict how many devices a traffic needs, and in which layout, from a running cluster's step costs."""
    if any(math.isnan(each or 0) for each in (rate, target_ttft_s, target_media_ttft_s, target_gap_s)):
        fail("the rate and the targets must be numbers")
    try:
        check_outputs(None, plot)
        measured, classes, source, caveat = _gather(Remote(url, api_key), model, traffic, rate)
    except BenchError as error:
        fail(printable(str(error)))
    except TriptychError as error:
        fail(printable(error.message))
    own = measured.targets
    targets = Targets(target_ttft_s or own.ttft_s, target_media_ttft_s or own.media_ttft_s, target_gap_s or own.gap_s)
    capacity = CapacityModel(measured.costs, classes, targets)
    found = candidates(capacity, measured.has_tower, devices, measured.devices)
    verdict = " ".join(filter(None, (report.verdict(capacity, targets, found), caveat)))
    assumed = list(report.assumptions(capacity, targets, measured, source))
    if as_json:
        facts = {"rate": capacity.rate, "targets": targets, "costs": measured.costs, "traffic": classes}
        facts["assumptions"] = assumed
        typer.echo(msgspec.json.format(msgspec.json.encode({"verdict": verdict, **facts, "layouts": found})))
    else:
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(verdict, end="\n\n", style="bold")
        console.print(report.table(found))
        console.print("\nThis is a prediction. It assumes:", *map(printable, assumed), sep="\n")
    if plot:
        from triptych.planner.plot import draw

        try:
            draw(found, capacity.rate, f"{measured.model} on {measured.device}", plot)
        except OSError as error:
            fail(error)


def _gather(
    remote: Remote, model: str | None, path: Path | None, rate: float | None
) -> tuple[Measurements, Traffic, str, str | None]:
    """The costs, the traffic at the wanted rate, where that is from, and why the costs may not suit it."""
    trace = read_trace(path) if path else []
    measured = _measurements(remote, model)
    if not trace:
        if not measured.traffic:
            raise BenchError("the cluster has had no requests in ten minutes. Send it some, or name a --traffic file")
        scale = rate / total_rate(measured.traffic) if rate else 1
        count = total_rate(measured.traffic) * measured.traffic_s
        source = f"like the cluster's latest {count:,.0f} requests, which came within {measured.traffic_s:,.0f} s"
        return measured, merged(measured.traffic, scale), source, None
    if not (rate := rate or rate_of(trace)):
        raise BenchError(f"the requests of {path} all have the same timestamp or none, so give a --rate")
    name = f"{measured.model}@{measured.revision}"
    classes = traffic_of(trace, rate, remote, name, measured.max_tokens, lambda text: typer.echo(text, err=True))
    time.sleep(2 * STATUS_DELAY_S)  # for the encoders to report what the samples cost
    source = f"like the {len(trace):,} requests that {path} has within {span_s(trace):,.1f} s. "
    source += "All media is new, and each prefix is computed once"
    caveat = report.context_caveat(measured.traffic, classes)
    return _measurements(remote, name), classes, source, caveat


def _measurements(remote: Remote, model: str | None) -> Measurements:
    remote.fleet()  # which has a large fleet's nodes send their figures now
    with remote.request("GET", "/v1/fleet/measurements") as response:
        served = msgspec.json.decode(response.read(), type=list[Measurements])
    by_name = {f"{each.model}@{each.revision}": each for each in served}
    matching = [each for name, each in by_name.items() if model in (None, name, each.model)]
    if len(matching) != 1:
        raise BenchError(f"name one of the served models with --model: {', '.join(by_name) or 'there is none'}")
    return matching[0]
