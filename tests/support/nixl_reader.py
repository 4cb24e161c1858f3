"""A process that reads a pool over NIXL when it is told to, so that a test can kill it in the middle."""

import os
import signal
import sys
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener

import torch

from common.transfer.nixl_agent import NixlAgent
from common.transfer.pages import Pages


def _obey(pipe):
    agent, pool = NixlAgent(), Pages(8, 1024, torch.device("cpu"))
    agent.register(pool)
    while handle := pipe.recv():
        agent.connect(handle)
        read = agent.read(handle, list(range(8)), pool, list(reversed(range(8))))  # a request for each page
        pipe.send("begun")
        while not read.is_done():
            pipe.poll(0.001)
        pipe.send("done")


class Reader:
    def __init__(self, process, pipe):
        self._process, self._pipe = process, pipe

    def begin(self, handle):
        self._pipe.send(handle)
        assert self._pipe.poll(100) and self._pipe.recv() == "begun"

    def read(self, handle):
        self.begin(handle)
        assert self._pipe.poll(100) and self._pipe.recv() == "done"

    def kill(self):
        if self._process.poll() is None:
            os.kill(self._process.pid, signal.SIGKILL)
        self._process.wait(30)


@contextmanager
def nixl_reader():
    from support.forked import ForkedCommand, fork_server  # not on the path of the reader itself

    with Listener() as listener:
        server = fork_server(sys.executable, "torch")
        process = ForkedCommand(server, [__file__, listener.address], os.devnull, dict(os.environ))
        reader = Reader(process, listener.accept())
    try:
        yield reader
    finally:
        reader.kill()


if __name__ == "__main__":
    _obey(Client(sys.argv[1]))
