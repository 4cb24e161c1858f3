"""`triptych models`: list, load and unload the models of a running cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.table import Table

from triptych.client import Client, Progress, TriptychError
from triptych.options import fail
from triptych.terminal.remote import DEFAULT_URL, UNWRAPPED, AdminKey, Url

T = TypeVar("T")

app = typer.Typer(help="List, load and unload the models of a running cluster.", no_args_is_help=True)

_Model = Annotated[str, typer.Argument(metavar="NAME[@REVISION]")]


@app.command("list")
def list_models(url: Url = DEFAULT_URL, api_key: AdminKey = None) -> None:
    """Show what is loaded, and what else the registry has."""
    fleet = _run(url, api_key, Client.describe_fleet)
    rows = {(entry.name, revision): "not loaded" for entry in fleet.registry for revision in entry.revisions}
    for model in fleet.models:
        state = f"{model.state} (current)" if model.current else model.state
        rows[model.name, model.revision] = f"{state}: {model.error}" if model.error else state
    table = Table(box=None, pad_edge=False)
    for title in ("NAME", "REVISION", "STATE"):
        table.add_column(title)
    for key, state in rows.items():
        table.add_row(*key, state)
    Console(markup=False, emoji=False, highlight=False, width=UNWRAPPED).print(table)
    if fleet.registry_error:
        fail(fleet.registry_error)


@app.command()
def load(model: _Model, url: Url = DEFAULT_URL, api_key: AdminKey = None) -> None:
    """Load a revision from the registry, and make it the current one. Ctrl-C takes the load back."""

    def show(progress: Progress) -> None:
        typer.echo(f"[{progress.done}/{progress.total}] {progress.message}", err=True)

    _run(url, api_key, lambda client: client.load_model(*_split(model), on_progress=show))
    typer.echo(f"loaded {model}")


@app.command()
def unload(model: _Model, url: Url = DEFAULT_URL, api_key: AdminKey = None) -> None:
    """Let a revision's requests finish, then free its memory."""
    _run(url, api_key, lambda client: client.unload_model(*_split(model)))
    typer.echo(f"unloaded {model}")


def _split(model: str) -> tuple[str, str | None]:
    name, at, revision = model.partition("@")
    if at and not revision:
        fail(f"{model} lacks a revision after the @")
    return name, revision or None


def _run(url: str, api_key: str | None, call: Callable[[Client], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with Client(url, api_key) as client:
            return await call(client)

    try:
        return asyncio.run(connected())
    except TriptychError as error:
        fail(error.message)
