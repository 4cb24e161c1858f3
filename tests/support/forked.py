"""Runs a `triptych` command in a process that is forked from one with the slow imports done."""

import json
import os
import signal
import subprocess
import threading
import time
from functools import cache
from pathlib import Path


class _Server:
    """It ends when this process does, and so closes its input."""

    def __init__(self, python, engine):
        command = [python, "-P", Path(__file__).with_name("fork_server.py"), engine]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._lock = threading.Lock()

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        assert reply, "the fork server has ended"
        return json.loads(reply)


@cache
def fork_server(python, engine):
    """The first call starts it, in the caller's namespaces, and does not wait for its imports."""
    return _Server(python, engine)


class ForkedCommand:
    """With as much of `subprocess.Popen`'s interface as the tests use.

    `arguments` are those of `triptych`, or a Python file and its own. The environment comes too late for variables
    that libraries read when they are imported.
    """

    def __init__(self, server, arguments, log_path, environment, host=None):
        self._server, self._status = server, None
        self.pid = server.ask(
            arguments=arguments, log_path=log_path, environment=environment, host_pid=host and host.pid
        )

    def poll(self):
        if self._status is None:
            self._status = self._server.ask(poll=self.pid)
        return self._status

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout_s):
        deadline_s = time.monotonic() + timeout_s
        while self.poll() is None:
            assert time.monotonic() < deadline_s, "the process did not end"
            time.sleep(0.01)
        return self.poll()
