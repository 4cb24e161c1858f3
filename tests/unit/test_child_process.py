"""The supervisor that `triptych up` and a node's further models share, on real processes."""

import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from common.supervisor.child import ChildProcess


def start(child, script):
    child.start(["/bin/sh", "-c", script], dict(os.environ))
    return child


def reaped(child):
    while not child.reap():
        time.sleep(0.005)
    return child


def first_words(child):
    select.select([child.pipe], [], [])
    return os.read(child.pipe, 100)


@pytest.mark.parametrize(
    ("script", "status", "error"),
    [("printf 'no room' >&0; exit 1", 1, "no room"), ("kill -9 $$", -9, "its process ended with status -9")],
)
def test_an_end_is_reported_once_with_its_cause(script, status, error):
    child = reaped(start(ChildProcess(), script))
    assert (child.pid, child.exit_status, child.error) == (None, status, error)
    assert not child.reap()


def test_a_command_that_cannot_start_is_not_tried_again_at_once():
    child = ChildProcess()
    child.start(["/no/such/program"], {})
    assert "cannot start a process" in child.error and not child.is_due


def test_the_delay_grows_to_a_limit_and_a_stable_run_resets_it():
    child = ChildProcess()
    assert reaped(start(child, "exit 1")).is_due
    delays_s = [reaped(start(child, "exit 1")).restart_delay_s for _ in range(6)]
    assert delays_s == [1.5, 3.5, 7.5, 15.5, 30, 30] and not child.is_due
    start(child, "exit 1").started_at_s -= 61
    assert reaped(child).is_due


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_stop_leaves_neither_its_process_group_nor_its_shared_memory():
    script = "trap '' INT; touch /dev/shm/triptych-$$-0123456789abcdef; sleep 600 & echo $! >&0; wait"
    child = start(ChildProcess(has_own_group=True), script)
    grandchild = psutil.Process(int(first_words(child)))
    segment = Path(f"/dev/shm/triptych-{child.pid}-0123456789abcdef")
    assert os.getpgid(grandchild.pid) == child.pid and segment.exists()
    child.stop(signal.SIGINT, grace_s=0)
    assert child.exit_status == -signal.SIGKILL and not segment.exists()
    assert grandchild.pid not in [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]


def test_a_stop_finishes_a_reap_that_was_interrupted():
    child = start(ChildProcess(), "exit 0")
    os.waitpid(child.pid, 0)
    child.stop(0, grace_s=60)
    assert child.pid is None and child.pipe is None


_BEFORE_EXECVE = """
import os, sys, msgspec
from common.supervisor.child import ChildProcess
children = [ChildProcess(), ChildProcess()]
for child, script in zip(children, ["read _; printf 'told to fail' >&0", "cat; echo orphaned"]):
    child.start(["/bin/sh", "-c", script], dict(os.environ))
    os.set_inheritable(child.pipe, True)
os.execv(sys.executable, [sys.executable, "-c", sys.argv[1], msgspec.json.encode(children)])
"""
_AFTER_EXECVE = """
import os, sys, time, msgspec
from common.supervisor.child import ChildProcess
failing, lasting = msgspec.json.decode(sys.argv[1], type=list[ChildProcess])
os.write(failing.pipe, b"\\n")
while not failing.reap():
    time.sleep(0.005)
print(failing.error, lasting.reap(), os.get_inheritable(lasting.pipe), flush=True)
"""


def test_children_outlast_an_execve_and_end_with_their_parent():
    output = subprocess.check_output([sys.executable, "-c", _BEFORE_EXECVE, _AFTER_EXECVE], text=True)
    assert output.splitlines() == ["told to fail False False", "orphaned"]
