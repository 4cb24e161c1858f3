"""A supervised child process: started, noticed when it ends, cleaned up after, and restarted with a growing delay."""

import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec
import psutil

from common.supervisor import fork_server
from common.transfer import segments

_MAX_RESTART_DELAY_S = 30
_STABLE_AFTER_S = 60
_GROUP_GRACE_S = 5
_POLL_S = 0.02
_MAX_ERROR_BYTES = 2000
_FROZEN_AFTER_LIMITS = 3  # of silence. By then routers have given it up, and a short pause has had time to end.
_LONGEST_LOOK_S = 1  # after a longer one this process was stopped too, as by a laptop's sleep

BEAT, NO_MORE_BEATS = b"\0", b"\1"
"""What a child writes to its pipe, besides why it failed."""


class ChildProcess(msgspec.Struct):
    """Plain data and no `Popen`, so that a parent can hand it to the program that it becomes by `execve`."""

    has_own_group: bool = False
    """Its own process group keeps the terminal's Ctrl-C from it, and ends together with it."""
    pid: int | None = None
    pipe: int | None = None
    """The other end is its stdin. The child ends when this closes, and may write here."""
    exit_status: int | None = None
    error: str | None = None
    """Why it is not running, until it is started again."""
    started_at_s: float = 0
    restart_at_s: float = 0
    restart_delay_s: float = 0
    written: bytes = b""
    silent_s: float | None = None
    """None until its first heartbeat."""
    looked_at_s: float = 0

    def __post_init__(self) -> None:
        if self.pipe is not None:  # handed over. A later child that inherited it would keep this one alive.
            os.set_inheritable(self.pipe, False)

    @property
    def is_due(self) -> bool:
        return self.pid is None and time.monotonic() >= self.restart_at_s

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        """By this process's fork server, if it has one. A failure leaves `pid` at None, and sets `error`."""
        self.started_at_s = time.monotonic()
        try:
            forked = fork_server.fork(command, environment, self.has_own_group)
            self.pid, pipe = forked or _spawn(command, environment, self.has_own_group)
        except (OSError, ValueError) as error:
            self.error = f"cannot start a process: {error}"
            self.restart_at_s = self.started_at_s + _MAX_RESTART_DELAY_S
        else:
            pipe.setblocking(False)
            self.pipe, self.exit_status, self.error = pipe.detach(), None, None

    def send_signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill_if_frozen(self, silence_limit_s: float) -> bool:
        """Call this several times a second."""
        now_s = time.monotonic()
        if self.silent_s is not None:
            self.silent_s += min(_LONGEST_LOOK_S, now_s - self.looked_at_s)
        self.looked_at_s = now_s
        self._read_pipe()
        if self.silent_s is None or self.silent_s < _FROZEN_AFTER_LIMITS * silence_limit_s:
            return False
        self.written, self.silent_s = f"it was frozen for {self.silent_s:.0f} s".encode(), None
        self.send_signal(signal.SIGKILL)
        return True

    def reap(self) -> bool:
        """Whether it has ended since the last call. If so, clean up after it and set the time of its restart."""
        if self.pid is None:
            return False
        with suppress(ChildProcessError):  # a KeyboardInterrupt cut the last call short, and this one finishes it
            has_ended, status = os.waitpid(self.pid, os.WNOHANG)
            if not has_ended:
                return False
            self.exit_status = os.waitstatus_to_exitcode(status)
        self.error = self._close_pipe() or f"its process ended with status {self.exit_status}"
        if self.has_own_group:
            _end_group(self.pid)
        segments.sweep([self.pid])
        now_s = time.monotonic()
        delay_s = 0 if now_s - self.started_at_s > _STABLE_AFTER_S else self.restart_delay_s
        self.restart_at_s, self.restart_delay_s = now_s + delay_s, min(_MAX_RESTART_DELAY_S, 2 * delay_s + 0.5)
        self.pid = None
        return True

    def stop(self, number: int, grace_s: float) -> None:
        """Send the signal, and SIGKILL once the grace has run out. Blocks until the child is reaped."""
        deadline_s = time.monotonic() + grace_s
        self.send_signal(number)
        while self.pid and not self.reap():
            if time.monotonic() >= deadline_s:
                self.send_signal(signal.SIGKILL)
            time.sleep(_POLL_S)

    def _read_pipe(self) -> None:
        with suppress(OSError):  # it has nothing more
            while self.pipe is not None and (data := os.read(self.pipe, _MAX_ERROR_BYTES)):
                self.silent_s = None if data.endswith(NO_MORE_BEATS) else 0
                self.written = (self.written + data.translate(None, BEAT + NO_MORE_BEATS))[:_MAX_ERROR_BYTES]

    def _close_pipe(self) -> str:
        """Returns what the child wrote there."""
        self._read_pipe()
        if self.pipe is not None:
            os.close(self.pipe)
        written, self.pipe, self.written, self.silent_s = self.written, None, b"", None
        return written.decode(errors="replace")


def _spawn(command: list[str], environment: dict[str, str], has_own_group: bool) -> tuple[int, socket.socket]:
    group: dict[str, Any] = {"setpgroup": 0} if has_own_group else {}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        as_stdin = os.POSIX_SPAWN_DUP2, theirs.fileno(), 0
        pid = os.posix_spawn(command[0], command, environment, file_actions=[as_stdin], **group)
        return pid, socket.socket(fileno=ours.detach())


def _end_group(leader: int) -> None:
    """Media workers, or vLLM's ranks. Python's resource tracker outlives those, and unlinks their memory."""
    deadline_s = time.monotonic() + _GROUP_GRACE_S
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGTERM)
        while time.monotonic() < deadline_s and any(_is_alive_in(leader, p) for p in psutil.process_iter(["status"])):
            time.sleep(_POLL_S)
        os.killpg(leader, signal.SIGKILL)


def _is_alive_in(group: int, process: psutil.Process) -> bool:
    with suppress(OSError):
        return os.getpgid(process.pid) == group and process.info["status"] != psutil.STATUS_ZOMBIE
    return False
