"""`triptych up`: runs every role as its own process, restarts those that die, and leaves nothing behind."""

import signal
import time
from contextlib import suppress
from functools import partial

import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from common.api.fleet import FleetDescription
from common.errors import StartupError
from common.rpc.address import Address, own_host
from common.telemetry.startup import StartupTimer
from router.auth.keys import read_keys
from router.tls import tls_context
from triptych.children import plan_cluster
from triptych.members import POLL_S, STOP_GRACE_S, Member, check_alive, keep_alive, prepare, supervising
from triptych.settings import UpSettings

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def launch(settings: UpSettings) -> None:
    timer = StartupTimer()
    with supervising(partial(_drain, timeout_s=settings.drain_timeout_s + STOP_GRACE_S)) as members:
        # Before the download, and so that another server's /ready is not taken for ours.
        Address(settings.host, settings.port).listen().close()
        tls_context(settings)
        children = plan_cluster(settings, *prepare(settings, console.print))
        timer.end_phase("fetching and planning")
        key = next((key.key for key in read_keys(settings).values()), None)
        console.print(f"Starting {', '.join(child.name for child in children)}")
        for child in children:
            members.append(Member(child, settings, console.print))
            members[-1].start()
        timer.end_phase("shared imports")
        url, models = _wait_until_ready(settings, key, members)
        timer.end_phase("loading")
        console.print(f"Started in {timer}")
        console.print(f"Triptych is serving {', '.join(models)} at {url}/v1. Press Ctrl-C to stop.", style="bold")
        console.print(f"The fleet and a playground are at {url}/")
        keep_alive(members)


def _drain(members: list[Member], timeout_s: float) -> None:
    (router, *nodes), deadline_s = members, time.monotonic() + timeout_s
    router.process.send_signal(signal.SIGTERM)
    while router.process.pid and not router.process.reap() and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
        for node in nodes:
            node.keep_alive()


def _wait_until_ready(settings: UpSettings, key: str | None, members: list[Member]) -> tuple[str, list[str]]:
    url = f"{settings.scheme}://{Address(own_host(settings.host), settings.port)}"
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with (
        # Its certificate is for another name, and it is our own child that has this port.
        httpx.Client(base_url=url, headers=headers, timeout=0.5, trust_env=False, verify=False) as http,
        Progress(
            *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
        ) as progress,
    ):
        task = progress.add_task("Loading", total=len(members))
        ready: set[str] = set()
        while True:
            check_alive(members)
            with suppress(httpx.HTTPError):
                fleet = FleetDescription.model_validate_json(http.get("/v1/fleet").raise_for_status().content)
                started = {node.pid for node in fleet.nodes if node.state != "loading"}
                ready |= {each.name for each in members if each.name == "router" or each.process.pid in started}
                phases = dict.fromkeys(node.phase for node in fleet.nodes if node.phase)
                progress.update(task, completed=len(ready), description=", ".join(phases).capitalize() or "Loading")
                for model in fleet.models:
                    if model.state == "failed":
                        raise StartupError(f"could not load {model.name}@{model.revision}: {model.error}")
                if len(ready) == len(members) and all(model.state == "serving" for model in fleet.models):
                    if (response := http.get("/ready")).is_error:
                        raise StartupError(response.json()["error"]["message"])
                    return url, [model.name for model in fleet.models]
            time.sleep(POLL_S)
