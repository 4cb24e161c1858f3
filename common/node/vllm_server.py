"""What prefill and decode nodes on vLLM share: starting the engine, and stepping it on the compute thread."""

import asyncio
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import psutil
import torch

from common.config.checkpoint import Checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute
from common.engine.vllm.job import Report
from common.engine.vllm.options import engine_config, prepare_environment
from common.engine.vllm.rank_messages import RankSetup
from common.errors import StartupError
from common.node.server import NodeServer
from common.rpc.address import Address
from common.rpc.protocol import HEARTBEAT_S, Role
from common.rpc.rooms import Transport
from common.scheduling.quota import Quota
from common.scheduling.step_profile import StepProfiler, prefill_budget_tokens
from common.transfer.nixl_agent import rdma_shortfall
from common.transfer.transports import Transports

if TYPE_CHECKING:
    from common.engine.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

_POLL_S = 0.001


class VllmServer(NodeServer):
    engine: "VllmEngine"

    def __init__(self, settings: KvSettings) -> None:
        super().__init__(settings)
        prepare_environment(settings)
        self.quota = Quota()
        self.kv_settings = settings
        self._side_channel = Address(settings.host, settings.kv_port or 0).listen()
        self.blocks_used = 0
        self._commands: list[Callable[[], None]] = []
        self._after_commands: list[Callable[[], None]] = []

    @abstractmethod
    def apply(self, report: Report) -> None: ...

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.for_vllm(self.kv_settings)

    def open_transports(self, compute: Compute) -> Transports:
        """The data goes to the ranks. This process only talks."""
        return Transports(Transport.TCP, self.kv_settings.host, torch.device("cpu"))

    async def start_engine(
        self, checkpoint: Checkpoint, compute: Compute, ranks: RankSetup | None, **defaults: Any
    ) -> int:
        def load() -> "VllmEngine":
            from common.engine.vllm.engine import VllmEngine

            is_prefill = self.role is Role.PREFILL
            config = engine_config(self.kv_settings, checkpoint, compute, is_prefill=is_prefill, defaults=defaults)
            with TemporaryDirectory(prefix="triptych-") as sockets:  # the ranks need the names only to connect
                os.environ["VLLM_RPC_BASE_PATH"] = sockets
                engine = VllmEngine(config, ranks, self._side_channel, _exit_with_rank)
                engine.calibrate(checkpoint.id, StepProfiler(), StepProfiler())  # it compiles meanwhile
            return engine

        self._model_id = checkpoint.id
        try:
            self.engine = await self.on_compute_thread(load)
        except (ValueError, RuntimeError) as error:  # as vLLM refuses a configuration, or lacks a kernel or memory
            raise StartupError(f"vLLM cannot start: {error}") from error
        except Exception as error:
            if type(error) is Exception:  # as it reports a rank, which has logged its own cause
                raise StartupError("a rank of vLLM could not start; its error is above") from error
            raise
        self._watch = asyncio.create_task(
            _watch_ranks(psutil.Process().children(), self.kv_settings.peer_policy.silent_beats)
        )
        if shortfall := rdma_shortfall():
            self.transports.note_fallback(shortfall)
        self.kv_format, self.kv_tokens = self.engine.kv_format, self.engine.kv_tokens
        return self.engine.max_tokens

    def calibrate(self) -> None:
        self.engine.calibrate(self._model_id, self.profiler, self.prompt_profiler)

    def command(self, call: Callable[[], None], then: Callable[[], None] | None = None) -> None:
        """Run `call` on the compute thread before the next step, and `then` here after that step."""
        self._commands.append(call)
        if then:
            self._after_commands.append(then)
        self.changed()

    async def step(self) -> bool:
        """A failure ends the node, because vLLM's state is then unknown. Routers resume its requests elsewhere."""
        commands, self._commands = self._commands, []
        after, self._after_commands = self._after_commands, []

        least, started_s = self.throttle.least_priority, time.monotonic()
        prefill_budget = prefill_budget_tokens(self.prompt_profiler.profile)

        def run() -> Report:
            for command in commands:
                command()
            return self.engine.step(least, prefill_budget)

        report = await self.on_compute_thread(run)
        has_freed, self.blocks_used = report.blocks_used < self.blocks_used, report.blocks_used
        if report.tokens_computed:
            self.counters.update(steps=1, tokens_computed=report.tokens_computed)
            has_prompts = self.role is Role.DECODE and report.tokens_computed > len(report.scheduled)
            self.note_step(report.tokens_computed, started_s, report.priority, has_prompts)
        for attempt, tokens in report.scheduled.items():
            self.timer.step(attempt, started_s, Role.PREFILL if tokens > 1 else None, tokens=tokens)
        for attempt in report.evicted:
            self.preempt(attempt)
        self.apply(report)
        for call in after:
            call()
        if report.must_poll and not report.tokens_computed and not self._commands:
            await asyncio.sleep(_POLL_S)
        return bool(report.tokens_computed or report.must_poll or report.preempted or has_freed)


async def _watch_ranks(children: list[psutil.Process], max_checks: int) -> None:
    """With a frozen rank, the node would go on answering heartbeats and compute nothing."""
    ranks = [child for child in children if "VLLM::" in child.name()]
    stopped_checks = 0
    while stopped_checks < max_checks:
        await asyncio.sleep(HEARTBEAT_S)
        with suppress(psutil.Error):  # vLLM notices a dead one
            stopped_checks = stopped_checks + 1 if any(rank.status() == psutil.STATUS_STOPPED for rank in ranks) else 0
    log.error("a rank of vLLM is frozen")
    for rank in ranks:
        rank.kill()
    _exit_with_rank()  # before a step that was waiting for it crashes


def _exit_with_rank() -> None:
    log.error("a rank of vLLM has died")
    os._exit(1)
