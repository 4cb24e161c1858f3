"""`triptych up`: runs every role as its own process, restarts those that die, and leaves nothing behind."""

import os
import signal
import time
from contextlib import suppress

import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from common.api.fleet import FleetDescription
from common.config.checkpoint import Checkpoint, fetch_checkpoint
from common.config.registry import serves_own_model
from common.config.resources import shorten_openmp_spins
from common.config.settings import EngineName, KernelChoice
from common.errors import StartupError
from common.node.servable import check_servable
from common.rpc.address import Address, own_host
from common.supervisor import fork_server
from common.supervisor.child import ChildProcess
from common.supervisor.lifecycle import LAUNCHER_VARIABLE, triptych_command, with_settings
from common.telemetry.startup import StartupTimer
from router.auth.keys import read_keys
from triptych import preload
from triptych.memory_plan import MemoryPlan
from triptych.plan import Child, plan_cluster, plan_gpus
from triptych.settings import UpSettings

_POLL_S = 0.2
_STOP_GRACE_S = 5

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class _Member:
    """The router or a node."""

    def __init__(self, child: Child, settings: UpSettings) -> None:
        self.name = child.name
        self._silence_limit_s = settings.silence_limit_s
        self._command = triptych_command(*child.arguments)
        keys = {"api_key": settings.api_key, "admin_key": settings.admin_key} if child.name == "router" else {}
        self._environment = with_settings(dict(os.environ), keys | {"cluster_secret": settings.cluster_secret})
        self._environment |= {LAUNCHER_VARIABLE: child.name, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.process = ChildProcess(has_own_group=True)

    def keep_alive(self) -> None:
        if self.process.kill_if_frozen(self._silence_limit_s):
            console.print(f"{self.name} has frozen; ending it")
        if self.process.reap():
            console.print(f"{self.name} ended with status {self.process.exit_status}; restarting it")
        if self.process.is_due:
            self.start()

    def start(self) -> None:
        self.process.start(self._command, self._environment)
        if self.process.error:
            raise StartupError(f"{self.name}: {self.process.error}")


def launch(settings: UpSettings) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    members: list[_Member] = []
    timer = StartupTimer()
    try:
        # Before the download, and so that another server's /ready is not taken for ours.
        Address(settings.host, settings.port).listen().close()
        _start_fork_server(settings)
        children = _prepare(settings)
        timer.end_phase("fetching and planning")
        key = next((key.key for key in read_keys(settings).values()), None)
        console.print(f"Starting {', '.join(child.name for child in children)}")
        for child in children:
            members.append(_Member(child, settings))
            members[-1].start()
        timer.end_phase("shared imports")
        url, models = _wait_until_ready(settings, key, members)
        timer.end_phase("loading")
        console.print(f"Started in {timer}")
        console.print(f"Triptych is serving {', '.join(models)} at {url}/v1. Press Ctrl-C to stop.", style="bold")
        console.print(f"The fleet and a playground are at {url}/")
        while True:
            time.sleep(_POLL_S)
            for member in members:
                member.keep_alive()
    except KeyboardInterrupt as interrupt:
        if members and interrupt.args == (signal.SIGTERM,):
            with suppress(KeyboardInterrupt):  # a second signal cuts the drain short
                _drain(members, settings.drain_timeout_s + _STOP_GRACE_S)
    finally:
        _stop(members)


def _start_fork_server(settings: UpSettings) -> None:
    """One may be running already. Some nodes need variables of their own to be set before their imports."""
    if settings.engine is EngineName.VLLM:
        fork_server.stop()
        return
    if settings.kernels is KernelChoice.TORCH:
        fork_server.stop()
        shorten_openmp_spins()
    preload.start()


def _prepare(settings: UpSettings) -> list[Child]:
    """The weights are fetched last, once it is known that the model can be served and fits."""
    memory: MemoryPlan | None = None

    def plan(checkpoint: Checkpoint | None) -> None:
        nonlocal memory
        if checkpoint:
            check_servable(settings, checkpoint)
        if planned := plan_gpus(settings, checkpoint):
            memory, description = planned
            console.print(description)

    if not serves_own_model(settings):
        plan(None)
        return plan_cluster(settings, None, memory)
    console.print(f"Fetching {settings.model}")
    checkpoint = fetch_checkpoint(settings, weights=True, check=plan)
    return plan_cluster(settings, checkpoint, memory)


def _drain(members: list[_Member], timeout_s: float) -> None:
    (router, *nodes), deadline_s = members, time.monotonic() + timeout_s
    router.process.send_signal(signal.SIGTERM)
    while router.process.pid and not router.process.reap() and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        for node in nodes:
            node.keep_alive()


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _wait_until_ready(settings: UpSettings, key: str | None, members: list[_Member]) -> tuple[str, list[str]]:
    url = f"http://{Address(own_host(settings.host), settings.port)}"
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with (
        httpx.Client(base_url=url, headers=headers, timeout=0.5, trust_env=False) as http,
        Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress,
    ):
        task = progress.add_task("Loading", total=len(members))
        ready: set[str] = set()
        while True:
            for member in members:
                if member.process.reap():
                    raise StartupError(f"{member.name} ended with status {member.process.exit_status} while starting")
            with suppress(httpx.HTTPError):
                fleet = FleetDescription.model_validate_json(http.get("/v1/fleet").raise_for_status().content)
                started = {node.pid for node in fleet.nodes if node.state != "loading"}
                ready |= {each.name for each in members if each.name == "router" or each.process.pid in started}
                progress.update(task, completed=len(ready))
                for model in fleet.models:
                    if model.state == "failed":
                        raise StartupError(f"could not load {model.name}@{model.revision}: {model.error}")
                if len(ready) == len(members) and all(model.state == "serving" for model in fleet.models):
                    if (response := http.get("/ready")).is_error:
                        raise StartupError(response.json()["error"]["message"])
                    return url, [model.name for model in fleet.models]
            time.sleep(_POLL_S)


def _stop(members: list[_Member]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    for member in members:  # the router first, so that it does not report the nodes as lost
        member.process.stop(signal.SIGINT if member.name == "router" else signal.SIGKILL, _STOP_GRACE_S)
    fork_server.stop()
