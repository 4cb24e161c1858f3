"""How every Triptych process logs, starts and ends."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from common.errors import StartupError

LAUNCHER_VARIABLE = "_TRIPTYCH_LAUNCHED_AS"
"""Set by `triptych up` to a child's name. Such a child ends when the launcher closes its stdin or dies."""

log = logging.getLogger(__name__)


def set_up_process(name: str) -> None:
    if LAUNCHER_VARIABLE in os.environ:
        name = os.environ[LAUNCHER_VARIABLE]
        threading.Thread(target=_end_with_stdin, daemon=True).start()
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in ("common", "router", "triptych"):
        logging.getLogger(package).setLevel(logging.INFO)


def run_to_exit(main: Callable[[], Awaitable[None]]) -> NoReturn:
    """Run `main`, then exit without joining threads: one may be in the middle of a long step."""

    async def guarded() -> None:
        status = 1
        try:
            await main()
            status = 0
        except StartupError as error:
            log.error("error: %s", error)
        except Exception:
            log.exception("crashed")
        sys.stderr.flush()
        os._exit(status)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    loop = uvloop.new_event_loop()
    loop.run_until_complete(guarded())
    raise AssertionError("unreachable")


def _end_with_stdin() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
