"""The `triptych bench` command."""

import asyncio
import secrets
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


class WorkloadName(StrEnum):
    IMAGES = "images"
    DECODE = "decode"
    MIXED = "mixed"
    PRIORITY = "priority"
    DEADLINE = "deadline"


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
        list[WorkloadName] | None, typer.Option(help="Workload to run. Repeatable.", show_default="all")
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option(help="JSON of an earlier run to show beside this one. Repeatable.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results to this file.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the photos and texts.", show_default="new")] = None,
    model: Annotated[str | None, typer.Option(help="Model to ask for.", show_default="the first listed")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Its hub id or folder.", show_default="the model")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TRIPTYCH_API_KEY", help="The server's key.")] = None,
) -> None:
    """Measure any OpenAI-compatible server."""
    from triptych.bench.inputs import BenchError
    from triptych.bench.report import Result, table
    from triptych.bench.run import measure

    errors = Console(stderr=True, markup=False)
    seed = secrets.randbits(32) if seed is None else seed
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    results = []
    try:
        earlier = [r for path in compare or [] for r in msgspec.json.decode(path.read_bytes(), type=list[Result])]
        with Progress(*columns, console=errors, refresh_per_second=1) as progress:
            for target in url or ["http://127.0.0.1:8000"]:
                label, _, address = target.rpartition("=")
                run = measure(
                    address,
                    label=label or address,
                    workloads=[name.value for name in workload or WorkloadName],
                    seed=seed,
                    model=model,
                    tokenizer=tokenizer,
                    api_key=api_key,
                    progress=progress,
                )
                results.append(asyncio.run(run))
        Console().print(table(results + earlier))
        if json:
            json.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    except (BenchError, OSError, msgspec.DecodeError) as error:
        errors.print(f"error: {error}")
        raise typer.Exit(1) from error
