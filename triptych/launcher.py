"""`triptych up`: runs every role as its own process, restarts those that die, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from common.api.fleet import FleetDescription
from common.config.checkpoint import fetch_checkpoint
from common.config.registry import serves_own_model
from common.errors import StartupError
from common.rpc.address import Address, own_host
from common.supervisor.lifecycle import LAUNCHER_VARIABLE, with_settings
from common.transfer import segments
from router.auth.keys import read_keys
from triptych.plan import Child, plan_cluster
from triptych.settings import UpSettings

_POLL_S = 0.2
_STOP_GRACE_S = 5
_STABLE_AFTER_S = 60
_MAX_RESTART_DELAY_S = 30

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class _Process:
    def __init__(self, child: Child, settings: UpSettings) -> None:
        self.name = child.name
        self._command = [sys.executable, "-P", "-m", "triptych", *child.arguments]
        keys = {"api_key": settings.api_key, "admin_key": settings.admin_key} if child.name == "router" else {}
        self._environment = with_settings(dict(os.environ), keys | {"cluster_secret": settings.cluster_secret})
        self._environment |= {LAUNCHER_VARIABLE: child.name, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._restart_delay_s = 0.0
        self._restart_at_s: float | None = None
        self._start()

    def keep_alive(self) -> None:
        """Restart the process if it has ended, with a growing delay while it keeps ending."""
        now_s = time.monotonic()
        if self._restart_at_s is None and self.popen.poll() is not None:
            self.clean_up()
            if now_s - self._started_s > _STABLE_AFTER_S:
                self._restart_delay_s = 0
            console.print(f"{self.name} ended with status {self.popen.returncode}; restarting it")
            self._restart_at_s = now_s + self._restart_delay_s
            self._restart_delay_s = min(_MAX_RESTART_DELAY_S, 2 * self._restart_delay_s + 0.5)
        if self._restart_at_s is not None and now_s >= self._restart_at_s:
            self._restart_at_s = None
            self._start()

    def clean_up(self) -> None:
        if self.popen.stdin and not self.popen.stdin.closed:
            self.popen.stdin.close()
            _end_group(self.popen.pid)
        segments.sweep([self.popen.pid])

    def _start(self) -> None:
        # Its own process group keeps the terminal's Ctrl-C from it. Its own session would also give it its
        # own scheduling group on Linux, where `nice` would no longer rank it against the others.
        self.popen = subprocess.Popen(self._command, env=self._environment, stdin=subprocess.PIPE, process_group=0)
        self._started_s = time.monotonic()


def _end_group(leader: int) -> None:
    """A router's decoders, or vLLM's ranks. Python's resource tracker outlives those, and unlinks their memory."""
    deadline_s = time.monotonic() + _STOP_GRACE_S
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGTERM)
        while time.monotonic() < deadline_s and any(_is_alive_in(leader, p) for p in psutil.process_iter(["status"])):
            time.sleep(0.02)
        os.killpg(leader, signal.SIGKILL)


def _is_alive_in(group: int, process: psutil.Process) -> bool:
    with suppress(OSError):
        return os.getpgid(process.pid) == group and process.info["status"] != psutil.STATUS_ZOMBIE
    return False


def launch(settings: UpSettings) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    processes: list[_Process] = []
    try:
        # Before the download, and so that another server's /ready is not taken for ours.
        Address(settings.host, settings.port).listen().close()
        checkpoint = None
        if serves_own_model(settings):
            console.print(f"Fetching {settings.model}")
            checkpoint = fetch_checkpoint(settings, weights=True)
        key = next((key.key for key in read_keys(settings).values()), None)
        for child in plan_cluster(settings, checkpoint):
            processes.append(_Process(child, settings))
        url, models = _wait_until_ready(settings, key, processes)
        console.print(f"Triptych is serving {', '.join(models)} at {url}/v1. Press Ctrl-C to stop.", style="bold")
        console.print(f"The fleet and a playground are at {url}/")
        while True:
            time.sleep(_POLL_S)
            for process in processes:
                process.keep_alive()
    except KeyboardInterrupt as interrupt:
        if processes and interrupt.args == (signal.SIGTERM,):
            with suppress(KeyboardInterrupt):  # a second signal cuts the drain short
                _drain(processes, settings.drain_timeout_s + _STOP_GRACE_S)
    finally:
        _stop(processes)


def _drain(processes: list[_Process], timeout_s: float) -> None:
    (router, *nodes), deadline_s = processes, time.monotonic() + timeout_s
    router.popen.terminate()
    while router.popen.poll() is None and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        for node in nodes:
            node.keep_alive()


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _wait_until_ready(settings: UpSettings, key: str | None, processes: list[_Process]) -> tuple[str, list[str]]:
    url = f"http://{Address(own_host(settings.host), settings.port)}"
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    console.print(f"Starting {', '.join(process.name for process in processes)}")
    with (
        httpx.Client(base_url=url, headers=headers, timeout=0.5, trust_env=False) as http,
        Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress,
    ):
        task = progress.add_task("Loading", total=len(processes))
        ready: set[str] = set()
        while True:
            for process in processes:
                if process.popen.poll() is not None:
                    raise StartupError(f"{process.name} ended with status {process.popen.returncode} while starting")
            with suppress(httpx.HTTPError):
                fleet = FleetDescription.model_validate_json(http.get("/v1/fleet").raise_for_status().content)
                started = {node.pid for node in fleet.nodes if node.state != "loading"}
                ready |= {each.name for each in processes if each.name == "router" or each.popen.pid in started}
                progress.update(task, completed=len(ready))
                for model in fleet.models:
                    if model.state == "failed":
                        raise StartupError(f"could not load {model.name}@{model.revision}: {model.error}")
                if len(ready) == len(processes) and all(model.state == "serving" for model in fleet.models):
                    if (response := http.get("/ready")).is_error:
                        raise StartupError(response.json()["error"]["message"])
                    return url, [model.name for model in fleet.models]
            time.sleep(_POLL_S)


def _stop(processes: list[_Process]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    deadline_s = time.monotonic() + _STOP_GRACE_S
    for process in processes:  # the router first, so that it does not report the nodes as lost
        process.popen.send_signal(signal.SIGINT if process.name == "router" else signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.popen.wait(max(0, deadline_s - time.monotonic()))
        process.popen.kill()
        process.popen.wait()
        process.clean_up()
