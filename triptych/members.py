"""What `triptych up` and `triptych device` share: child processes that are restarted, and that end with the command."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from common.config.checkpoint import Checkpoint, fetch_checkpoint
from common.config.registry import serves_own_model
from common.config.resources import shorten_openmp_spins
from common.config.settings import EngineName, KernelChoice
from common.config.vllm import require_vllm
from common.errors import StartupError
from common.node.servable import check_servable
from common.release import require_extra
from common.rpc.rooms import Transport
from common.supervisor import fork_server
from common.supervisor.child import ChildProcess
from common.supervisor.lifecycle import LAUNCHER_VARIABLE, triptych_command, with_settings
from triptych import preload
from triptych.children import Child, plan_gpus
from triptych.memory_plan import MemoryPlan
from triptych.settings import UpSettings

POLL_S = 0.2
STOP_GRACE_S = 5

Say = Callable[[str], None]


class Member:
    """The router or a node."""

    def __init__(self, child: Child, settings: UpSettings, say: Say) -> None:
        self.name = child.name
        self._say = say
        self._silence_limit_s = settings.silence_limit_s
        self._command = triptych_command(*child.arguments)
        keys = {"api_key": settings.api_key, "admin_key": settings.admin_key} if child.name == "router" else {}
        self._environment = with_settings(dict(os.environ), keys | {"cluster_secret": settings.cluster_secret})
        self._environment |= {LAUNCHER_VARIABLE: child.name, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.process = ChildProcess(has_own_group=True)

    def keep_alive(self) -> None:
        if self.process.kill_if_frozen(self._silence_limit_s):
            self._say(f"{self.name} has frozen; ending it")
        if self.process.reap():
            self._say(f"{self.name} ended with status {self.process.exit_status}; restarting it")
        if self.process.is_due:
            self.start()

    def start(self) -> None:
        self.process.start(self._command, self._environment)
        if self.process.error:
            raise StartupError(f"{self.name}: {self.process.error}")


@contextmanager
def supervising(drain: Callable[[list[Member]], None]) -> Iterator[list[Member]]:
    """A signal ends the block, and then the members that were added to the list. SIGTERM drains them first."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    members: list[Member] = []
    try:
        yield members
    except KeyboardInterrupt as interrupt:
        if members and interrupt.args == (signal.SIGTERM,):
            with suppress(KeyboardInterrupt):  # a second signal cuts the drain short
                drain(members)
    finally:
        _stop(members)


def prepare(
    settings: UpSettings, say: Say, most_gpus: int | None = None
) -> tuple[Checkpoint | None, MemoryPlan | None]:
    """The weights are fetched last, once it is known that the model can be served and fits."""
    if settings.engine is EngineName.VLLM:
        require_vllm("--engine vllm", "nixl")
    if settings.transport is Transport.NIXL:
        require_extra("--transport nixl", "nixl", "nixl")
    _start_fork_server(settings)
    memory: MemoryPlan | None = None

    def plan(checkpoint: Checkpoint | None) -> None:
        nonlocal memory
        if checkpoint:
            check_servable(settings, checkpoint)
        if planned := plan_gpus(settings, checkpoint, most_gpus):
            memory, description = planned
            say(description)

    if not serves_own_model(settings):
        plan(None)
        return None, memory
    say(f"Fetching {settings.model}")
    checkpoint = fetch_checkpoint(settings, weights=True, check=plan)
    return checkpoint, memory


def check_alive(starting: list[Member]) -> None:
    for member in starting:
        if member.process.reap():
            raise StartupError(f"{member.name} ended with status {member.process.exit_status} while starting")


def keep_alive(members: list[Member]) -> NoReturn:
    while True:
        time.sleep(POLL_S)
        for member in members:
            member.keep_alive()


def _start_fork_server(settings: UpSettings) -> None:
    """One may be running already. Some nodes need variables of their own to be set before their imports."""
    if settings.engine is EngineName.VLLM:
        fork_server.stop()
        return
    if settings.kernels is KernelChoice.TORCH:
        fork_server.stop()
        shorten_openmp_spins()
    preload.start()


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _stop(members: list[Member]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    for member in members:  # the router first, so that it does not report the nodes as lost
        member.process.stop(signal.SIGINT if member.name == "router" else signal.SIGKILL, STOP_GRACE_S)
    fork_server.stop()
