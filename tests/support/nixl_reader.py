"""A process that reads a pool over NIXL when it is told to, so that a test can kill it in the middle."""

import multiprocessing
from contextlib import contextmanager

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
        self._process.kill()
        self._process.join()


@contextmanager
def nixl_reader():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_obey, args=(theirs,))
    process.start()
    theirs.close()
    reader = Reader(process, ours)
    try:
        yield reader
    finally:
        reader.kill()
