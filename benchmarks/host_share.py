"""Times the host's share of a decode step on the GPU path: all that a worker does between two steps of its device.

A real worker streams to a client in another process, so scheduling, the step's layout, sampling, messages and
statuses all count. The layers are left out, since a graph runs them with one launch, and the vocabulary is so small
that a tensor operation costs only its launch. Without a GPU, Triton's kernels are not launched.
"""

import asyncio
import logging
import multiprocessing
import os
import random
import socket
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
import uvloop

from common.config.checkpoint import fetch_checkpoint
from common.engine.torch.dense_model import DenseModel
from common.engine.torch.graphs import DecodeGraphs
from common.rpc.address import Address, reserve_port
from common.rpc.link import Link
from common.rpc.protocol import Cancel, Declined, Failed, FailureKind, LocalPrefill, Role, Status, Tokens
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import Priority, Tenant
from common.supervisor.lifecycle import run_to_exit, set_up_process
from support import tiny
from triptych.nodes import SERVERS
from triptych.settings import WorkerSettings

SEQUENCES, STEPS, VOCABULARY = 256, 2000, 8
REPETITION = {"temperature": 0, "repetition_penalty": 1.05}
CASES = [
    ("Greedy", 3000, {"temperature": 0}, Priority.NORMAL),
    ("Repetition penalty", 3000, REPETITION, Priority.NORMAL),
    ("Repetition penalty", 12_000, REPETITION, Priority.NORMAL),
    ("Repetition penalty, Interactive", 3000, REPETITION, Priority.INTERACTIVE),
    ("Top-k, top-p and presence penalty", 3000, {"top_k": 4, "top_p": 0.8, "presence_penalty": 1.5}, Priority.NORMAL),
]


def leave_out_layers():
    def prompt_logits(_, spans, kv):
        return torch.randn(sum(span.sampler is not None for span in spans), VOCABULARY, device=kv.device)

    patch.object(DenseModel, "__call__", prompt_logits).start()
    patch.object(DenseModel, "decode", lambda *_: 1).start()
    if not torch.cuda.is_available():
        patch.object(DecodeGraphs, "is_captured", property(lambda _: True, lambda *_: None), create=True).start()
        patch("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None).start()


def is_listening(settings):
    with socket.socket() as probe:
        return probe.connect_ex((settings.host, settings.port)) == 0


async def receive(messages):
    arrived_s, message = await messages.get()
    if isinstance(message, Failed | Declined):
        raise RuntimeError(message)
    return arrived_s, message


async def steps_s(messages):
    """The times between the tokens of steps that have all the sequences."""
    times_s = []
    while len(times_s) <= STEPS:
        arrived_s, message = await receive(messages)
        if isinstance(message, Tokens) and len(message.tokens) == SEQUENCES:
            times_s.append(arrived_s)
    return [later - earlier for earlier, later in pairwise(times_s)]


def run_worker(settings):
    leave_out_layers()
    set_up_process("worker", settings)
    logging.disable(logging.WARNING)
    run_to_exit(lambda: SERVERS[Role.WORKER](settings).run())


async def main(settings, worker):
    messages = asyncio.Queue()
    while not is_listening(settings):
        assert worker.is_alive(), "the worker has ended"
        await asyncio.sleep(0.1)
    link = Link(
        Address(settings.host, settings.port),
        lambda message, _: messages.put_nowait((time.perf_counter(), message)),
        lambda reason: messages.put_nowait((0, Failed(0, FailureKind.INTERNAL, reason))),
        peer_policy=settings.peer_policy,
        watch=True,
    )
    while not isinstance(status := (await receive(messages))[1], Status) or status.state != "ready":
        pass
    model, numbers = fetch_checkpoint(settings, weights=False).id, random.Random(0)
    print(f"{SEQUENCES} sequences on {status.device}\n\n| Sampling | Tokens | Median | p90 |\n|---|---|---|---|")
    for case, (name, length, fields, priority) in enumerate(CASES):
        attempts = range(case * SEQUENCES, (case + 1) * SEQUENCES)
        for attempt in attempts:
            tokens = numbers.choices(range(VOCABULARY), k=length + attempt % 16)
            sampling, tenant = SamplingParams(4000, seed=attempt, **fields), Tenant(priority=priority)
            link.send(LocalPrefill(attempt, model, tokens, len(tokens), sampling, attempt, [], 0, 0, tenant=tenant))
        deciles = statistics.quantiles(await steps_s(messages), n=10)
        print(f"| {name} | {length:,} | {1e3 * deciles[4]:.2f} ms | {1e3 * deciles[8]:.2f} ms |", flush=True)
        for attempt in attempts:
            link.send(Cancel(attempt))
        while not isinstance(status := (await receive(messages))[1], Status) or status.load.running:
            pass
    link.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 1 << 15}
        tiny.save_text_model(Path(folder), "llama", vocab_size=VOCABULARY, **shape)
        sizes = {"kv_cache_size": "1GiB", "chunk_tokens": 1 << 16, "threads": 1, "max_batch": SEQUENCES}
        settings = WorkerSettings(model=folder, port=reserve_port("127.0.0.1"), kernels="triton", **sizes)
        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
        worker = multiprocessing.get_context("spawn").Process(target=run_worker, args=[settings])
        worker.start()
        try:
            uvloop.run(main(settings, worker))
        finally:
            worker.kill()
