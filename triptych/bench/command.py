"""The `triptych bench` command."""

import asyncio
import math
import secrets
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from common.scheduling.traffic import Targets
from triptych.bench.inputs import BenchError
from triptych.bench.outputs import check_outputs
from triptych.bench.plan import DEFAULT_SWEEP, Sweep
from triptych.bench.trace import read_trace


class WorkloadName(StrEnum):
    IMAGES = "images"
    SCREENSHOT = "screenshot"
    TURNS = "turns"
    DECODE = "decode"
    MIXED = "mixed"
    PRIORITY = "priority"
    DEADLINE = "deadline"
    SWEEP = "sweep"
    FLOOD = "flood"
    VIDEO = "video"
    REPLAY = "replay"


_SWEEP = "Sweep"
_USUAL = [name for name in WorkloadName if name not in (WorkloadName.VIDEO, WorkloadName.REPLAY)]


def _positive(help_: str, show_default: bool | str = True, names: tuple[str, ...] = ()) -> Any:
    return typer.Option(*names, min=1e-3, max=1e4, help=help_, show_default=show_default, rich_help_panel=_SWEEP)


def bench(
    url: Annotated[
        list[str] | None,
        typer.Option(
            envvar="TRIPTYCH_URL",
            help="Server to measure, as URL or LABEL=URL. Repeat it to measure several, one after another.",
            show_default="http://127.0.0.1:8000",
        ),
    ] = None,
    workload: Annotated[
        list[WorkloadName] | None,
        typer.Option(help="Workload to run. Repeatable. video and replay must be named.", show_default="all"),
    ] = None,
    traffic: Annotated[
        Path | None, typer.Option(dir_okay=False, help="JSONL file of requests: replayed, or drawn from in a sweep.")
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(help="JSON of an earlier run to show beside this one. Repeatable.")
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results to this file.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the photos and texts.", show_default="new")] = None,
    model: Annotated[str | None, typer.Option(help="Model to ask for.", show_default="the first listed")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Its hub id or folder.", show_default="the model")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TRIPTYCH_API_KEY", help="The server's key.")] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw it: a .png, .svg or .pdf file.", rich_help_panel=_SWEEP)
    ] = None,
    rate: Annotated[list[float] | None, _positive("Requests per second. Repeatable.", show_default="doubling")] = None,
    rate_duration_s: Annotated[float, _positive("Time at each rate.")] = Sweep.duration_s,
    photo_share: Annotated[
        float, typer.Option(min=0, max=1, help="Share of the requests that bring a new photo.", rich_help_panel=_SWEEP)
    ] = Sweep.photo_share,
    chat_ttft_s: Annotated[
        float, _positive("Target for a chat's first token.", names=("--chat-ttft-s", "--target-ttft-s"))
    ] = Targets.ttft_s,
    photo_ttft_s: Annotated[
        float, _positive("The same with a photo or video.", names=("--photo-ttft-s", "--target-media-ttft-s"))
    ] = Targets.media_ttft_s,
    gap_s: Annotated[
        float, _positive("Target for every gap between tokens.", names=("--gap-s", "--target-gap-s"))
    ] = Targets.gap_s,
) -> None:
    """Measure any OpenAI-compatible server."""
    from common.config.resources import allow_many_files
    from triptych.bench.report import differences, read, sweep_table, table, write
    from triptych.bench.run import measure

    allow_many_files()
    errors = Console(stderr=True, markup=False)
    seed = secrets.randbits(32) if seed is None else seed
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    results, workloads = [], [name.value for name in workload or ([WorkloadName.REPLAY] if traffic else _USUAL)]
    plan = Sweep(rate or (), photo_share, rate_duration_s, Targets(chat_ttft_s, photo_ttft_s, gap_s))
    try:
        earlier = [result for path in compare or [] for result in read(path)]
        if math.isnan(sum([*plan.rates, photo_share, rate_duration_s, chat_ttft_s, photo_ttft_s, gap_s])):
            raise BenchError("the sweep's options must be numbers")
        _check_workloads(workloads, plan, has_plot=bool(plot), has_traffic=bool(traffic))
        check_outputs(json, plot)
        plan = replace(plan, trace=read_trace(traffic) if traffic else ())
        with Progress(*columns, console=errors, refresh_per_second=1) as progress:
            for target in url or ["http://127.0.0.1:8000"]:
                label, _, address = target.rpartition("=")
                run = measure(
                    address,
                    label=label or address,
                    workloads=workloads,
                    seed=seed,
                    model=model,
                    tokenizer=tokenizer,
                    api_key=api_key,
                    progress=progress,
                    plan=plan,
                )
                results.append(asyncio.run(run))
                if json:  # at once, since the next server may fail
                    write(results, json)
        Console().print(*(sweep_table(result) for result in results if result.sweep), table(results + earlier))
        for difference in differences(results + earlier):
            errors.print(f"warning: {difference}")
        if plot:
            from triptych.bench.plot import draw

            draw([result for result in results + earlier if result.sweep], plot)
    except (BenchError, OSError) as error:
        errors.print(f"error: {error}")
        raise typer.Exit(1) from error


def _check_workloads(workloads: list[str], plan: Sweep, has_plot: bool, has_traffic: bool) -> None:
    sweeps, replays = WorkloadName.SWEEP in workloads, WorkloadName.REPLAY in workloads
    if has_plot and not sweeps:
        raise BenchError("--plot needs the sweep workload")
    if not sweeps and (replace(plan, targets=Targets()) if replays else plan) != DEFAULT_SWEEP:
        raise BenchError("the sweep's options need --workload sweep")
    if has_traffic != replays and not (has_traffic and sweeps):
        raise BenchError("--workload replay needs --traffic, and --traffic needs that workload or the sweep")
    if has_traffic and plan.photo_share != DEFAULT_SWEEP.photo_share:
        raise BenchError("with --traffic, the file says which requests have photos; leave out --photo-share")
