"""A simulated fleet whose steps take stated times, on devices that an encoder and a worker may share."""

import contextvars
import random
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import torch

from common.identity import Features, piece_key
from common.scheduling.blocks import BLOCK_TOKENS
from common.scheduling.duty import Duty
from common.transfer.pages import Pages
from common.wire import Modality, Tensor
from router.balance.measurements import costs_of
from router.request import Piece
from simulation import model
from simulation.loop import Loop, current_process
from simulation.world import World

PIECE_ROWS, CHUNK_TOKENS, KV_TOKENS, MAX_BATCH = 256, 2048, 200_000, 256


@dataclass(frozen=True)
class StatedCosts:
    step_s: float
    """Of any step of the language model."""
    token_s: float
    context_s: float
    """For each token that a stream attends to."""
    row_s: float

    def language_step_s(self, spans):
        context = sum(end for start, end in spans if end - start == 1)
        return self.step_s + self.token_s * sum(end - start for start, end in spans) + self.context_s * context


def new_piece(rng):
    features = Features(Tensor("uint8", [8], rng.randbytes(8)))
    return Piece(features, PIECE_ROWS, modality=Modality.IMAGE, key=piece_key(model.MODEL, Modality.IMAGE, features))


class DeviceWorld(World):
    """With `jobs`, each device has only the nodes for its job, for good. Else it has both, and the fleet balances.

    As `replicas`, each device has a router of its own.
    """

    def __init__(self, costs, devices, targets, jobs=None, replicas=False, routers=2):
        sizes = {"kv_cache_size": KV_TOKENS // BLOCK_TOKENS, "embedding_cache_size": 4 * KV_TOKENS}
        sizes |= {"chunk_tokens": CHUNK_TOKENS, "max_batch": MAX_BATCH, "encode_batch": 1}
        sizes |= {f"target_{name}": value for name, value in vars(targets).items()}
        duties = [job.duty.value for job in jobs] if jobs else ["auto"] * devices
        super().__init__(0, [devices, 0, 0], duties, devices if replicas else routers, balances=not jobs, **sizes)
        self.loop.close()
        self.loop, self._costs, self.are_replicas = _DeviceLoop(costs), costs, replicas
        for number, job in enumerate(jobs or ()):
            absent = [f"encode-{number}"] * (not job.encodes) + [f"worker-{number}"] * (job.duty is Duty.STANDBY)
            self.nodes = [name for name in self.nodes if name not in absent]

    def nodes_of(self, router):
        return [name for name in self.nodes if not self.are_replicas or _device(name) == _device(router)]

    def replacements(self):
        """Like GPUs, these devices have one core, and their streams do not pause."""
        own = {
            "common.engine.torch.engine.ModelRunner": partial(_Runner, self._costs),
            "encode_node.runner.family_of": lambda _: SimpleNamespace(tower=lambda *_: _tower),
            "common.node.base.memory_domain": lambda: _device(current_process().name),
            "common.node.server.usable_cores": lambda: 1,
            "common.node.server.release_freed_memory": lambda: None,
            "common.node.device_share.stream_pause_s": lambda *_: 0,
            "router.balance.balancer.costs_of": lambda group: replace(costs_of(group), is_cpu=False),
        }
        checks = self.stalls.replacements()
        return {name: new for name, new in super().replacements().items() if name not in checks} | own


def _device(name):
    return name.partition("-")[2]


def _tower(batch):
    return [torch.zeros(PIECE_ROWS, 1)] * len(batch)


class _Runner:
    shape = SimpleNamespace(vocabulary=2**31, hidden=4096)
    kv_format, state_blocks, attends_both_ways, max_tokens = None, 0, False, 32_768
    grammars = model.ModelRunner.grammars

    def __init__(self, costs, _checkpoint, _weights, compute, settings, **_):
        self.compute, self.blocks, self._costs = compute, settings.kv_cache_size, costs
        self.kv = Pages(self.blocks, 8, compute.device)
        weight_bytes = model.CHECKPOINT.step_parameters * compute.dtype.itemsize
        self.kv_token_bytes = weight_bytes * costs.context_s / costs.step_s

    def calibrate(self, profiler, steps):
        for count, tokens in steps:
            profiler.record(count * tokens, self._costs.language_step_s([(0, tokens)] * count))

    def launches_at_once(self, _):
        return False

    def step(self, spans):
        tokens = [1 for span in spans if span.sampler]
        self.logprobs = [None] * len(tokens)
        return tokens


class _DeviceLoop(Loop):
    def __init__(self, costs):
        super().__init__(lambda _: 0.001)
        self._costs, self._devices, self._noise = costs, {}, random.Random(0)

    def run_in_executor(self, executor, work, *arguments):
        name = getattr(getattr(work, "func", None), "__qualname__", None)
        if name == "TorchEngine._compute":
            time_s = self._costs.language_step_s([(span.start, span.end) for span in work.args[0].values()])
        elif name == "EncodeServer._run":
            time_s = self._costs.row_s * sum(job.rows for job in work.args[0])
        else:
            return super().run_in_executor(executor, work, *arguments)
        future, device = self.create_future(), self._devices.setdefault(_device(current_process().name), _Device(self))
        device.begin(time_s * self._noise.uniform(0.95, 1.05), lambda: future.done() or future.set_result(work()))
        return future


class _Device:
    """Its busy nodes get equal shares of its time."""

    def __init__(self, loop):
        self._loop, self._left_s, self._since_s, self._timer = loop, {}, 0, None

    def begin(self, time_s, finish):
        self._advance()
        self._left_s[finish, current_process()] = time_s
        self._plan()

    def _advance(self):
        for step in self._left_s:
            self._left_s[step] -= (self._loop.time() - self._since_s) / len(self._left_s)
        self._since_s = self._loop.time()

    def _plan(self):
        if self._timer:
            self._timer.cancel()
        if self._left_s:
            step = min(self._left_s, key=self._left_s.get)
            delay_s = max(0, self._left_s[step]) * len(self._left_s)
            self._timer = self._loop.call_later(delay_s, self._end, step, context=contextvars.Context())

    def _end(self, step):
        self._advance()
        del self._left_s[step]
        finish, process = step
        self._loop.call_soon(finish, context=process.context.copy())
        self._plan()
