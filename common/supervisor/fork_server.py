"""A process that has done the slow imports, and forks a supervisor's children, which then share its pages.

It has no thread, no CUDA context and none of the children's settings. It forks twice, and the supervisor adopts the
orphan, so a forked child is signalled and reaped like any other, and does not depend on the server afterwards.
Only Linux can adopt. Without a server, children are new interpreters.
"""

import ctypes
import gc
import json
import logging
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_IMPORT_TIMEOUT_S, _FORK_TIMEOUT_S = 120, 2
_THREADS_END_S, _POLL_S = 1, 0.01
_PID_BYTES = 4
_ROOM_FOR_COMMAND = " " * 1000  # a child shows its own command in the memory that holds the server's

Run = Callable[[list[str]], object]
"""Runs a command line in a forked child."""


@dataclass
class _Server:
    pid: int
    control: socket.socket
    timeout_s: float


_server: _Server | None = None
"""A process has at most one."""


def spawn(command: list[str], environment: dict[str, str]) -> None:
    """Start a program that calls `serve`, unless one is running. Its imports read `environment`, not a child's."""
    global _server
    if _server or sys.platform != "linux":
        return
    ours, theirs = socket.socketpair()
    with theirs, suppress(OSError):  # each child will say why no process can be started
        actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        pid = os.posix_spawn(command[0], [*command, _ROOM_FOR_COMMAND], environment, file_actions=actions, setpgroup=0)
        _server = _Server(pid, ours, _IMPORT_TIMEOUT_S)


def split_off(run: Run) -> None:
    """Make a copy of this process its server. Call this before it starts a thread or opens a socket."""
    global _server
    if sys.platform != "linux" or psutil.Process().num_threads() > 1:
        return
    ours, theirs = socket.socketpair()
    with theirs:
        if not (pid := os.fork()):
            with _exiting():
                ours.close()
                os.dup2(theirs.fileno(), 0)
                theirs.close()
                _show_command([*sys.orig_argv[:1], "triptych", "fork-server"])
                end_with_parent()
                serve(run)
    _server = _Server(pid, ours, _FORK_TIMEOUT_S)


def fork(command: list[str], environment: dict[str, str], has_own_group: bool) -> tuple[int, socket.socket] | None:
    """A new child of this process and the other end of its stdin, or None if there is no server that works."""
    if _server is None:
        return None
    ours, theirs = socket.socketpair()
    try:
        _server.control.settimeout(_server.timeout_s)
        with theirs, _adopting_orphans():
            socket.send_fds(_server.control, [b"\0"], [theirs.fileno()])
            pid = int.from_bytes(_server.control.recv(_PID_BYTES))
        if not pid:
            raise ConnectionError("it has ended")
        _server.timeout_s = _FORK_TIMEOUT_S
        os.setpgid(pid, pid if has_own_group else os.getpgrp())
        ours.settimeout(_FORK_TIMEOUT_S)
        ours.sendall(json.dumps([command, environment]).encode() + b"\n")  # past the server, as it may hold keys
    except OSError as error:
        log.warning("the fork server failed (%s), so each new process does its own imports", error)
        ours.close()
        stop()
        return None
    return pid, ours


def stop() -> None:
    global _server
    if _server:
        _server.control.close()
        os.kill(_server.pid, signal.SIGKILL)
        os.waitpid(_server.pid, 0)
        _server = None


def end_with_parent() -> None:
    """Also in the middle of the imports. Forks do not inherit this."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(run: Run) -> NoReturn:
    """Fork a child for each descriptor that arrives on stdin, until that closes."""
    with _exiting():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()  # or each child's collections would copy these pages
        gc.enable()
        if not _can_fork():
            sys.exit("the fork server cannot fork, because an import has started a thread")
        control = socket.socket(fileno=0)
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if not (pid := _fork_orphan()):
                control.detach()
                os.dup2(descriptors[0], 0)
                os.close(descriptors[0])
                _become_child(run)
                break
            os.close(descriptors[0])
            control.sendall(pid.to_bytes(_PID_BYTES))
    raise AssertionError("unreachable")


def _can_fork() -> bool:
    """OpenBLAS ends its threads at the first fork. Those of OpenMP and of CUDA's driver would stay."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    deadline_s = time.monotonic() + _THREADS_END_S
    while psutil.Process().num_threads() > 1:
        if time.monotonic() > deadline_s:
            return False
        time.sleep(_POLL_S)
    return True


def _fork_orphan() -> int:
    """Like `os.fork`, but once it returns the child's parent has ended."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        if not (parent := os.fork()):
            if pid := os.fork():
                os.write(writer, pid.to_bytes(_PID_BYTES))
                os._exit(0)
            os.close(writer)
            return 0
        os.close(writer)
        if os.waitpid(parent, 0)[1]:
            raise OSError("cannot fork")
        return int.from_bytes(pipe.read(_PID_BYTES))


def _become_child(run: Run) -> None:
    with open(0, "rb", closefd=False) as stdin:
        request = stdin.readline()
    if not request:  # the supervisor has ended, or has given the server up
        return
    command, environment = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    _show_command(command)
    # Python reseeds its own generator.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    run(command)


def _show_command(command: list[str]) -> None:
    """For `ps`, which reads the memory where the program's arguments were put."""
    with suppress(OSError, ValueError):
        size = len(Path("/proc/self/cmdline").read_bytes())
        address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")
        ctypes.memmove(address, b"\0".join(map(os.fsencode, command))[: size - 1].ljust(size, b"\0"), size)


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Only for a moment, as nobody here would reap what a crashed child leaves."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


@contextmanager
def _exiting() -> Iterator[None]:
    """A fork must never return into the code of the process that it is a copy of."""
    status = 1
    try:
        yield
        status = 0
    except SystemExit as request:
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
        else:
            status = request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(status)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")
