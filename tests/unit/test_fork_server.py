"""This process supervises, and its children are forked by a server that has imported only numpy."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from common.supervisor import fork_server
from common.supervisor.child import ChildProcess
from support.cluster import eventually, frozen, is_gone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server")

SERVER = """
import numpy.random, sys, threading, time
from common.supervisor import fork_server
fork_server.end_with_parent()
{}
fork_server.serve(lambda command: exec(command[-1], {{"is_forked": True}}))
"""
REPORT = """
import json, os, random, numpy.random
report = {"is_forked": "is_forked" in globals(), "variables": dict(os.environ), "group": os.getpgrp()}
os.write(0, json.dumps(report | {"random": random.random(), "numpy": numpy.random.random()}).encode())
raise SystemExit(3)
"""
WAIT = "import os; os.write(0, bytes(1)); os.read(0, 1)"


def server_command(imports=""):
    return [sys.executable, "-c", SERVER.format(imports)]


@pytest.fixture
def start_server():
    def start(imports=""):
        before = psutil.Process().children()
        fork_server.spawn(server_command(imports), dict(os.environ))
        (server,) = set(psutil.Process().children()) - set(before)
        return server

    yield start
    fork_server.stop()


def start(code, variables=None, **options):
    child = ChildProcess(**options)
    child.start([sys.executable, "-c", code], variables or {"LANG": "C.UTF-8"})
    return child


def report(**options):
    child = start(REPORT, **options)
    pid = child.pid
    eventually(child.reap)
    assert child.exit_status == 3
    return json.loads(child.error) | {"pid": pid}


def test_each_child_has_its_own_variables_group_and_randomness(start_server):
    start_server()
    first, second = report(variables={"KEY": "secret"}, has_own_group=True), report(variables={"OTHER": "1"})
    assert first["is_forked"] and second["is_forked"]
    assert (first["variables"], second["variables"]) == ({"KEY": "secret"}, {"OTHER": "1"})
    assert (first["group"], second["group"]) == (first["pid"], os.getpgrp())
    assert first["random"] != second["random"] and first["numpy"] != second["numpy"]


def test_a_child_shows_its_command_and_outlives_the_server(start_server):
    spawned, server, child = start(WAIT), start_server(), start(WAIT)
    for each in spawned, child:
        eventually(lambda each=each: not each.kill_if_frozen(60) and each.silent_s is not None)
    assert psutil.Process(child.pid).cmdline()[:3] == [sys.executable, "-c", WAIT]
    assert psutil.Process(child.pid).num_fds() == psutil.Process(spawned.pid).num_fds()
    spawned.stop(signal.SIGKILL, 60)
    server.kill()
    assert not report()["is_forked"]
    assert not child.reap()
    child.stop(signal.SIGTERM, 60)
    assert child.exit_status == -signal.SIGTERM


def test_a_frozen_server_is_ended_and_children_start_without_it(start_server):
    server = start_server()
    assert report()["is_forked"]
    with frozen({"pid": server.pid}):
        assert not report()["is_forked"]
        assert is_gone(server)


def test_a_server_with_a_thread_does_not_fork(start_server):
    start_server("threading.Thread(target=time.sleep, args=[600], daemon=True).start()")
    assert not report()["is_forked"]


@pytest.mark.slow
def test_the_shortcuts_leave_transformers_and_scipy_as_they_would_be():
    code = """
import sys
from triptych.import_shortcuts import *
import_models_with_one_scan()
import_losses_without_scipy()
assert "transformers.loss.loss_utils" in sys.modules and "scipy.optimize" not in sys.modules
from transformers.loss.loss_for_object_detection import linear_sum_assignment
assert list(linear_sum_assignment([[2, 1], [1, 2]])[1]) == [1, 0]
from transformers.models import LlamaConfig
from transformers.utils import import_utils
listed = import_utils.define_import_structure(path := sys.modules["transformers.models"].__file__)
import_utils.create_import_structure_from_path.cache_clear()
assert listed == import_utils.define_import_structure.__wrapped__(path)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_server_that_is_still_importing_ends_with_its_supervisor():
    command = server_command("print(flush=True); time.sleep(600)")
    code = f"import os; from common.supervisor import fork_server as f; f.spawn({command}, dict(os.environ)); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        (server,) = psutil.Process(supervisor.pid).children()
        supervisor.kill()
    eventually(lambda: is_gone(server))
