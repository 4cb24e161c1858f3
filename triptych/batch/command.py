"""The `triptych batch` command."""

import asyncio
import json
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from common.api.fleet import FleetDescription
from common.errors import StartupError
from triptych.batch import results
from triptych.batch.jobs import Job, file_jobs, folder_jobs, media_files, read_schema
from triptych.batch.run import Runner
from triptych.client import TriptychError
from triptych.options import fail
from triptych.terminal.questions import default_model, transcribes
from triptych.terminal.remote import DEFAULT_URL, Key, Remote, Url, printable

_LOG_PERIOD_S = 10
_MAX_TOKENS = 512
_INTERRUPTED = 130
_GO_ON = "Run the same command again to go on."

Jobs = Callable[[], Iterable[Job]]


def _for_folder(help_: str) -> Any:
    return typer.Option(help=help_, rich_help_panel="With a folder")


def batch(
    source: Annotated[
        Path,
        typer.Option("--input", "--input-file", "-i", exists=True, help="JSONL in OpenAI's batch format, or media."),
    ],
    output: Annotated[Path, typer.Option("--output", "--output-file", "-o", dir_okay=False, help="JSONL of results.")],
    prompt: Annotated[str | None, _for_folder("What to ask about each file. A speech model needs none.")] = None,
    schema: Annotated[Path | None, _for_folder("File with a JSON schema that each answer follows.")] = None,
    model: Annotated[str | None, _for_folder("Default: the first that is served.")] = None,
    max_tokens: Annotated[int | None, _for_folder(f"Of each answer. Default: {_MAX_TOKENS}.")] = None,
    each_page: Annotated[
        bool, typer.Option("--each-page", help="Ask about each page of a PDF.", rich_help_panel="With a folder")
    ] = False,
    extra_body: Annotated[str | None, _for_folder("Further fields of each request, as a JSON object.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Send again what failed in an earlier run.")
    ] = False,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Requests at once.", show_default="what keeps the cluster busy")
    ] = None,
    patience_s: Annotated[float, typer.Option(min=0, help="Time to wait for a cluster that is full or away.")] = 600,
    url: Url = DEFAULT_URL,
    api_key: Key = None,
) -> None:
    """Run a file of requests, or one prompt over a folder of media. Run it again to go on after an interruption."""
    remote = Remote(url, api_key)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        fleet = remote.fleet()
        if source.is_dir() or media_files(source)[0]:
            if model:
                with remote.request("GET", f"/v1/models/{quote(model)}"):  # or a typo would fail every file
                    pass
            fields = _fields(extra_body, schema, max_tokens)
            jobs = _media_jobs(source, fleet, model, prompt, fields, each_page)
        elif any(each is not None for each in (prompt, schema, model, max_tokens, extra_body)) or each_page:
            raise StartupError(f"{source} is read as a file of requests, which say for themselves what they ask")
        else:
            jobs = partial(file_jobs, source)
        if output.exists() and not output.is_file():
            raise StartupError(f"{output} must be a plain file, because it is also the record of what is done")
        if output.exists() and output.samefile(source):
            raise StartupError("the output must be another file than the input")
        wanted = {job.id for job in jobs()}
        if not wanted:
            raise StartupError(f"{source} has nothing to ask")
        with results.opened(output, wanted, retry_failed) as written, _progress(written, len(wanted)) as show:
            open_jobs = (job for job in jobs() if job.id not in written.done)
            asyncio.run(_run(remote, open_jobs, written, concurrency, patience_s, show))
    except TriptychError as error:
        fail(printable(error.message))
    except (StartupError, OSError, UnicodeError) as error:
        fail(printable(str(error)))
    except KeyboardInterrupt:
        typer.echo(f"Stopped. {_GO_ON}", err=True)
        raise typer.Exit(_INTERRUPTED) from None
    typer.echo(f"{len(wanted) - written.failed} of {len(wanted)} succeeded. The results are in {output}", err=True)
    if written.failed:
        first = f" The first: {printable(written.first_error)}" if written.first_error else " Their lines say why."
        fail(f"{written.failed} failed, and --retry-failed would send them again.{first}")


def _fields(extra_body: str | None, schema: Path | None, max_tokens: int | None) -> dict[str, Any]:
    try:
        fields = {**json.loads(extra_body or "{}")}
    except (ValueError, TypeError) as error:
        raise StartupError(f"--extra-body must be a JSON object: {error}") from error
    if fields.keys() & {"messages", "stream"}:
        raise StartupError("--extra-body cannot set messages or stream")
    fields |= {"response_format": read_schema(schema)} if schema else {}
    return fields | ({"max_tokens": max_tokens} if max_tokens is not None else {})


def _media_jobs(
    source: Path, fleet: FleetDescription, name: str | None, prompt: str | None, fields: dict[str, Any], each_page: bool
) -> Jobs:
    name = name or default_model(fleet, prefers_speech=prompt is None)
    if name is None:
        raise StartupError("no model is being served")
    is_speech = transcribes(fleet, name)
    if is_speech and prompt is not None:
        raise StartupError(f"{name} transcribes, and takes no --prompt")
    if not is_speech and prompt is None:
        raise StartupError("say what to ask, with --prompt")
    files, others = media_files(source, only_sound=is_speech)
    if others:
        lack = "have no sound" if is_speech else "are no media"
        typer.echo(printable(f"Leaving out {len(others)} file(s) that {lack}, such as {others[0].name!r}"), err=True)
    fields = {"model": name} | ({} if is_speech else {"max_tokens": _MAX_TOKENS}) | fields
    return partial(folder_jobs, source if source.is_dir() else source.parent, files, prompt, fields, each_page)


async def _run(
    remote: Remote,
    jobs: Iterable[Job],
    written: results.Results,
    concurrency: int | None,
    patience_s: float,
    show: Callable[[str], None],
) -> None:
    headers = {**remote.headers, b"X-Triptych-Priority": b"background"}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=remote.url, headers=headers, limits=limits, timeout=httpx.Timeout(None, connect=10)
    ) as http:
        try:
            await Runner(http, written, concurrency, patience_s, show).run(jobs)
        except StartupError as error:
            raise StartupError(f"{error}. {_GO_ON}") from error


@contextmanager
def _progress(written: results.Results, total: int) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    console, logged_s = Console(stderr=True, markup=False, highlight=False, soft_wrap=True), time.monotonic()
    if written.done:
        console.print(f"{len(written.done)} of {total} have their results already")
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total, completed=len(written.done))

        def show(obstacle: str) -> None:
            nonlocal logged_s
            notes = [f"{failed} failed"] if (failed := written.failed) else []
            if obstacle:
                notes.append(f"waiting: {printable(obstacle)}")
            progress.update(task, completed=len(written.done), description=", ".join(notes))
            if not console.is_terminal and time.monotonic() - logged_s > _LOG_PERIOD_S:
                logged_s = time.monotonic()
                console.print(", ".join([f"{len(written.done)} of {total} done", *notes]))

        yield show
