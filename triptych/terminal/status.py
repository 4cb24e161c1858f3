"""`triptych status`."""

import time
from collections import deque
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from common.api.fleet import FleetDescription, LayoutDescription, NodeDescription
from common.rpc.protocol import Role
from triptych.client import TriptychError
from triptych.options import fail
from triptych.terminal.remote import DEFAULT_URL, UNWRAPPED, Key, Remote, Url, printable

_PERIOD_S, _AVERAGED = 1, 5


def status(
    url: Url = DEFAULT_URL,
    api_key: Key = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every second, with rates.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /v1/fleet.")] = False,
) -> None:
    """Show a cluster's models and nodes. The exit status is 0 only if it can serve."""
    remote, console = Remote(url, api_key), Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNWRAPPED
    if watch and as_json:
        fail("--json cannot be used with --watch")
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(remote, console)
        return
    try:
        fleet, readiness_error = remote.fleet(), remote.readiness_error()
    except TriptychError as error:
        fail(printable(error.message))
    if as_json:
        typer.echo(fleet.model_dump_json(indent=2))
    else:
        console.print(_report(fleet, readiness_error, None))
    raise typer.Exit(1 if readiness_error else 0)


def _watch(remote: Remote, console: Console) -> None:
    """It outlasts a router's restart."""
    history = deque[tuple[float, dict[str, int]]](maxlen=_AVERAGED)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                fleet, now_s = remote.fleet(), time.monotonic()
                done = {node.id: _done(node) for node in fleet.nodes}
                before_s, before = history[0] if history else (now_s, {})
                history.append((now_s, done))
                rates = {id_: (done[id_] - before[id_]) / (now_s - before_s) for id_ in done.keys() & before}
                view = _report(fleet, remote.readiness_error(), rates)
            except TriptychError as error:
                view = Group(_line(error.message, "red"))
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(_PERIOD_S)


def _done(node: NodeDescription) -> int:
    return node.counters.get("pieces_encoded" if node.role == Role.ENCODE else "tokens_computed", 0)


def _report(fleet: FleetDescription, readiness_error: str | None, rates: dict[str, float] | None) -> Group:
    head = [_line(f"Not ready: {readiness_error}", "bold red") if readiness_error else _line("Ready", "bold green")]
    for model in fleet.models:
        state = f"{model.state}: {model.error}" if model.error else model.state
        head.append(_line(f"{model.name}@{model.revision[:12]}: {state}", "red" if model.error else ""))
    if any(node.duty for node in fleet.nodes):
        head += [_line(_layout(each), "") for each in fleet.layouts]
    head += [_line(fleet.registry_error, "red")] if fleet.registry_error else []
    nodes = sorted(fleet.nodes, key=lambda node: list(Role).index(Role(node.role)))
    addresses = {node.address for node in nodes}
    families = {node.address: [node] for node in nodes if node.host not in addresses}
    for node in nodes:
        if node.host in families:
            families[node.host].append(node)
    rows = [_row(family, rates, len(fleet.models) > 1) for family in families.values()]
    blank = dict.fromkeys(rows[0] if rows else ("NODE", "ADDRESS", "STATE"), "-")
    rows += [blank | {"ADDRESS": each.address, "STATE": f"unreachable: {each.reason}"} for each in fleet.unreachable]
    table = Table(*(rows[0] if rows else ()), box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row.values()))
    fallbacks = [_line(f"{node.id} is using {fallback}", "yellow") for node in nodes for fallback in node.fallbacks]
    workarounds = [_line(f"{node.id} is using {each}", "dim") for node in nodes for each in node.workarounds]
    if releases := sorted({node.version for node in nodes} - {fleet.version}):
        head.append(_line(f"The router runs {fleet.version}, but nodes run {', '.join(releases)}", "yellow"))
    warnings = [_line(warning, "yellow") for warning in fleet.warnings]
    return Group(*head, "", table if rows else "No node answers.", *warnings, *fallbacks, *workarounds)


def _layout(layout: LayoutDescription) -> str:
    changed = time.strftime("%X", time.localtime(layout.changed_at))
    change = f" A duty last changed at {changed}. {layout.reason}" if layout.reason else ""
    return f"{layout.model} runs as {layout.layout}.{change}"


def _state(family: list[NodeDescription]) -> str:
    """A node without a model of its own is as its models' processes are."""
    states = []
    for node in [each for each in family if each.state != "empty"] or family:
        duty = f", pinned to {node.duty}" if node.pinned else f", {node.duty} duty" * (node.duty not in (None, "both"))
        states.append((node.phase or node.state) + duty)
    return "; ".join(dict.fromkeys(states))


def _row(family: list[NodeDescription], rates: dict[str, float] | None, with_model: bool) -> dict[str, str]:
    """For a node and the processes of its further models. KV is that of the fullest pool."""
    node, pools = family[0], [each.kv_blocks_used / each.kv_blocks_total for each in family if each.kv_blocks_total]
    row = {
        "NODE": node.id,
        "ADDRESS": node.address,
        "STATE": _state(family),
        "DEVICE": ",".join(dict.fromkeys(each.device for each in family if each.device)) or "-",
        "VIA": ",".join(sorted({name for each in family for name in each.transports})) or "-",
        "RUN": str(sum(each.running for each in family)),
        "WAIT": str(sum(each.waiting for each in family)),
        "KV": f"{max(pools):.0%}" if pools else "-",
    }
    if rates is not None:
        unit = "pieces/s" if node.role == Role.ENCODE else "tok/s"
        row["RATE"] = f"{sum(rates.get(each.id, 0) for each in family):.1f} {unit}" if node.id in rates else "-"
    if with_model:
        row["MODELS"] = ",".join(f"{m.name}@{m.revision[:12]}" for each in family for m in each.models) or "-"
    return row


def _line(text: str, style: str) -> Text:
    return Text(printable(text), style)
