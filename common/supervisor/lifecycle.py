"""How every Triptych process logs, starts and ends."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import uvloop

from common.config.resources import allow_many_files
from common.config.settings import Settings, as_text
from common.errors import FatalError
from common.supervisor.child import BEAT, NO_MORE_BEATS
from common.telemetry.logs import LOG_VARIABLE, log_handler

LAUNCHER_VARIABLE = "_TRIPTYCH_LAUNCHED_AS"
"""A supervised child's name in the log. Such a child ends when its parent closes its stdin or dies."""
CHILD_MODEL_VARIABLE = "_TRIPTYCH_CHILD_MODEL"
"""The id of the model that a node has started this child process for."""
HANDOVER_VARIABLE = "_TRIPTYCH_HANDOVER"
"""The descriptor of a file with the state of a node that has unloaded its own model by `execve`."""

log = logging.getLogger(__name__)

# With Python's 700, collections take a quarter of the imports' time, and several start in each step of 1,000 streams.
# The other two keep a collection of the middle generation short while a backlog builds up.
_GC_THRESHOLDS = 20_000, 2, 50
_BEAT_S = 0.5


def set_up_process(name: str, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(*_GC_THRESHOLDS)
    allow_many_files()
    if LAUNCHER_VARIABLE in os.environ:
        name = os.environ[LAUNCHER_VARIABLE]
        threading.Thread(target=_end_with_stdin, daemon=True).start()
    set_up_logs(name, settings)


def set_up_logs(name: str, settings: Settings) -> None:
    os.environ[LOG_VARIABLE] = f"{settings.log_format} {name}"
    logging.basicConfig(level=logging.WARNING, handlers=[log_handler(name, settings.log_format)])
    logging.captureWarnings(True)
    for package in ("common", "router", "triptych"):
        logging.getLogger(package).setLevel(settings.log_level.upper())


def run_to_exit(main: Callable[[], Awaitable[None]]) -> NoReturn:
    """Run `main`, then exit without joining threads: one may be in the middle of a long step."""

    async def guarded() -> None:
        status = 1
        try:
            await main()
            status = 0
        except FatalError as error:
            log.error("error: %s", error)
            tell_parent(str(error))
        except Exception as error:
            log.exception("crashed")
            tell_parent(f"it crashed: {error!r}")
        sys.stderr.flush()
        os._exit(status)

    loop = uvloop.new_event_loop()
    loop.run_until_complete(guarded())
    raise AssertionError("unreachable")


def send_heartbeats() -> None:
    """From now on, a supervising parent ends this process if its event loop stops turning."""
    if LAUNCHER_VARIABLE in os.environ:
        _signal_parent(BEAT)
        asyncio.get_running_loop().call_later(_BEAT_S, send_heartbeats)


def announce_exec() -> None:
    """The new program will be silent while it starts."""
    if LAUNCHER_VARIABLE in os.environ:
        _signal_parent(NO_MORE_BEATS)


def triptych_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "triptych", *arguments]


def with_settings(environment: dict[str, str], values: dict[str, Any]) -> dict[str, str]:
    """An environment that gives a command these settings and no others."""
    kept = {name: value for name, value in environment.items() if not name.startswith("TRIPTYCH_")}
    return kept | {f"TRIPTYCH_{name.upper()}": as_text(value) for name, value in values.items() if value is not None}


def _signal_parent(sign: bytes) -> None:
    with suppress(OSError):  # the parent is not reading
        pipe = socket.socket(fileno=0)
        try:
            pipe.send(sign, socket.MSG_DONTWAIT)
        finally:
            pipe.detach()


def tell_parent(error: str) -> None:
    if CHILD_MODEL_VARIABLE in os.environ:
        with suppress(OSError):
            os.write(0, error.encode(errors="replace"))


def _end_with_stdin() -> None:
    with suppress(ConnectionError):
        while os.read(0, 1):
            pass
    os.kill(os.getpid(), signal.SIGINT)  # SIGTERM would drain
