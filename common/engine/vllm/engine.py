"""The `vllm` engine, as its node sees it. vLLM's core runs on the compute thread, and takes commands between steps."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.cuda import usable_gpus
from common.device.memory import is_out_of_memory
from common.device.sizing import Pools
from common.engine.interface import Engine, EngineConfig, EngineHost, KvOffer, Report, Request, StepLimits
from common.engine.vllm.adapters import AdapterCache
from common.engine.vllm.job import CoreReport, Job, Remote
from common.engine.vllm.options import engine_config, prepare_environment
from common.engine.vllm.rank_messages import RankSetup
from common.engine.vllm.rank_watch import exit_with_rank, watch_ranks
from common.engine.vllm.ranks import Ranks
from common.errors import StartupError, TooLargeError, summary
from common.identity import Adapter
from common.models.weights import Weights
from common.rpc.address import Address
from common.rpc.protocol import FailureKind, Load
from common.rpc.rooms import Ticket, Transport
from common.scheduling.blocks import BlockPool
from common.scheduling.duty import Duty
from common.scheduling.page_queue import PageQueue
from common.scheduling.sequence import Piece, Sequence
from common.scheduling.step_profile import StepProfiler
from common.transfer.embeddings import pool_pages
from common.transfer.inbox import Destination, OnClosed
from common.transfer.nixl_agent import rdma_shortfall
from common.transfer.transports import Transports

if TYPE_CHECKING:
    from common.engine.vllm.core import VllmCore

_POLL_S = 0.001
_KV_UNREAD = FailureKind.TRANSFER, "the KV did not arrive: vLLM could not read it; see that node's log"
_ONE_WAY_ATTENTION = (
    "causal attention inside images: this model attends both ways there, which vLLM cannot do on a CPU, "
    "so its answers about images differ from transformers'"
)


@dataclass
class _Entry:
    request: Request
    connector: dict[str, Any] | None
    adapter_load: "asyncio.Future[str | None] | None"
    is_submitted: bool = False
    has_read_kv: bool = False

    @property
    def is_ready(self) -> bool:
        """vLLM takes a hand-off only together with its first token."""
        sequence, load = self.request.sequence, self.adapter_load
        return (sequence.duty is not Duty.DECODE or sequence.is_streaming) and (load is None or load.done())


class VllmEngine(Engine):
    def __init__(self, config: EngineConfig, host: EngineHost) -> None:
        super().__init__(config, host)
        prepare_environment(config.settings)
        self._side_channel = Address(config.settings.host, config.settings.kv_port or 0).listen()
        self._entries: dict[int, _Entry] = {}
        self._unstarted: list[_Entry] = []
        self._commands: list[Callable[[], None]] = []
        self._removed: list[Request] = []
        self._blocks_used = 0
        self._parked: set[int] = set()

    def check(self, checkpoint: Checkpoint) -> None:
        compute = self.choose_compute(checkpoint)
        from vllm.platforms import current_platform

        if current_platform.device_type != "cpu" and (problem := usable_gpus(self.config.settings.device, range(1))[1]):
            raise StartupError(f"this vLLM runs only on a GPU, but {problem}. --engine torch can use the CPU")
        try:
            model = engine_config(self.config, checkpoint, compute).model_config
        except (ValueError, RuntimeError) as error:
            raise StartupError(f"vLLM cannot start: {summary(error)}") from error
        name = checkpoint.architecture.name
        if model.is_encoder_decoder or model.runner_type != "generate":
            raise StartupError(f"to vLLM, {name} is no decoder-only model that generates text")
        if checkpoint.has_tower and not model.is_multimodal_model:
            raise StartupError(f"vLLM gives {name} no media. --engine torch may run it")

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.for_vllm(self.config.settings, checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        """The data goes to the ranks. This process only talks."""
        return Transports(Transport.TCP, self.config.settings.host, torch.device("cpu"))

    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        settings, width, pools = (
            self.config.settings,
            checkpoint.embedding_width,
            self.config.pools(checkpoint, compute),
        )
        self.ranks = settings.tensor_parallel_size
        try:
            self._core = core = await self.host.on_compute_thread(partial(self._load, checkpoint, compute, pools))
        except (ValueError, RuntimeError) as error:  # as vLLM refuses a configuration, or lacks a kernel
            if is_out_of_memory(error):
                raise
            raise StartupError(f"vLLM cannot start: {error}") from error
        except Exception as error:
            if type(error) is Exception:  # as it reports a rank, which has logged its own cause
                raise StartupError("a rank of vLLM could not start; its error is above") from error
            raise
        self._watch = asyncio.create_task(watch_ranks(settings.peer_policy.silent_beats))
        for patch in core.ucx_patches:
            self.host.transports.note_ucx_patch(patch)
        if shortfall := rdma_shortfall():
            self.host.transports.note_fallback(shortfall)
        if core.ignores_two_way_attention and pools.row_bytes:
            self.host.transports.note_fallback(_ONE_WAY_ATTENTION)
        self.vocabulary, self.max_tokens = core.vocabulary, core.layout.max_tokens
        self.kv_format, self.kv_tokens, self.hands_over_kv = core.kv_format, core.layout.kv_tokens, core.hands_over_kv
        self.kv_token_bytes = self.ranks * core.layout.token_bytes
        self.takes_adapters, self._adapters = bool(core.kept_adapters), AdapterCache(core, self.host, self._command)
        pages = pool_pages(pools.embedding_bytes(self.max_tokens, self.kv_tokens), width, compute.dtype)
        self.embedding_pages, self._pages = pages, PageQueue(BlockPool(pages))
        if pools.row_bytes:
            self._ranks = Ranks(self.ranks, self.host.transports)
            setup = RankSetup(
                self._ranks.endpoint, pages, width, settings.transport, settings.host, settings.peer_policy
            )
            await self.host.on_compute_thread(partial(core.open_inboxes, setup))
            await self._ranks.have_joined.wait()

    def calibrate(self, profiler: StepProfiler, prompt_profiler: StepProfiler) -> None:
        self._core.calibrate(profiler, prompt_profiler)

    def add(self, request: Request) -> None:
        sequence, limit = request.sequence, self._core.longest_run
        longest = max((len(run) for piece in sequence.pieces for run in piece.ranges), default=0)
        if limit and longest > limit:
            raise TooLargeError(f"an image's {longest} tokens must be in one step, but its --chunk-tokens is {limit}")
        connector, adapter = self._connector_parameters(request), request.work.adapter
        entry = _Entry(request, connector, self.load_adapter(adapter) if adapter else None)
        self._entries[sequence.attempt] = entry
        self._unstarted.append(entry)
        self.host.changed()

    def load_adapter(self, adapter: Adapter) -> "asyncio.Future[str | None]":
        load = self._adapters.load(adapter)
        if not load.done():
            used = (entry.request.work.adapter for entry in self._entries.values())
            self._adapters.trim({each.digest for each in used if each})
        return load

    def pull_embedding(self, request: Request, piece: Piece, ticket: Ticket, on_closed: OnClosed) -> None:
        sequence, pages = request.sequence, piece.pages

        def closed(failure: str | None) -> None:
            piece.arrived = failure is None
            if piece.arrived:
                self._parked.discard(sequence.attempt)
                runs = {start: (pages, rows) for start, rows in piece.within(0, sequence.initial_length)}
                self._command(partial(self._core.land, sequence.attempt, runs))
            on_closed(failure)

        def settled() -> None:
            self._pages.pool.release(pages)
            self.host.changed()

        self._ranks.pull(ticket, pages, closed, settled)
        self._pages.pool.hold(pages)

    def leave_embedding(self, ticket: Ticket, reason: str) -> None:
        self._ranks.leave(ticket.bootstrap_room, reason)

    def kv_destination(self, request: Request, on_closed: OnClosed) -> Destination:
        return Destination(None, [], on_closed)

    def confirm(self, request: Request) -> None:
        self.host.transports.note_used(Transport.NIXL)
        self._command(partial(self._core.confirm, request.work.attempt))

    def remove(self, request: Request) -> None:
        entry = self._entries.pop(request.work.attempt, None)
        if entry and entry.is_submitted:
            self._command(partial(self._core.remove, request.work.attempt))
            self._removed.append(request)
        else:
            self._pages.release(request.sequence)

    async def step(self, limits: StepLimits) -> bool:
        self._submit_ready()
        commands, self._commands = self._commands, []
        removed, self._removed = self._removed, []

        def run() -> CoreReport:
            for command in commands:
                command()
            return self._core.step(limits)

        news = await self.host.on_compute_thread(run)
        has_freed, self._blocks_used = news.blocks_used < self._blocks_used, news.blocks_used
        for request in removed:  # only now is it certain that no rank reads their embeddings
            self._pages.release(request.sequence)
        self._parked = news.parked
        self.host.report(self._translate(news))
        self._give_out_pages()
        if news.must_poll and not news.report.step and not self._commands:
            await asyncio.sleep(_POLL_S)
        return bool(news.report.step or news.must_poll or news.report.preempted or has_freed or removed)

    def active(self) -> list[Sequence]:
        return [entry.request.sequence for attempt, entry in self._entries.items() if attempt not in self._parked]

    def load(self) -> Load:
        return Load(
            kv_blocks_used=self._blocks_used,
            kv_blocks_total=self._core.layout.pool_blocks,
            embedding_pages_used=self._pages.pool.used,
        )

    def _load(self, checkpoint: Checkpoint, compute: Compute, pools: Pools) -> "VllmCore":
        from common.engine.vllm.core import VllmCore

        config, chunk_tokens = engine_config(self.config, checkpoint, compute), self.config.chunk_tokens_on(compute)
        with TemporaryDirectory(prefix="triptych-") as sockets:  # the ranks need the names only to connect
            os.environ["VLLM_RPC_BASE_PATH"] = sockets
            core = VllmCore(config, self.config.duty, chunk_tokens, pools, self._side_channel, exit_with_rank)
            core.index_vocabulary(checkpoint.eos_token_ids)
            core.calibrate(StepProfiler(), StepProfiler())  # it compiles meanwhile
        return core

    def _connector_parameters(self, request: Request) -> dict[str, Any] | None:
        if request.kv_room is None:
            return None
        if not self.hands_over_kv:
            raise ValueError("this model's state cannot be handed over")
        if request.sequence.duty is Duty.PREFILL:
            return {"do_remote_decode": True}
        remote = Remote.read(request.kv_location, request.sequence.initial_length, self._core.layout.block_sizes)
        return remote.as_parameters(request.kv_room.bootstrap_host)

    def _submit_ready(self) -> None:
        unstarted = [entry for entry in self._unstarted if self._entries.get(entry.request.work.attempt) is entry]
        self._unstarted = [entry for entry in unstarted if not entry.is_ready]
        for entry in [entry for entry in unstarted if entry.is_ready]:
            if failure := entry.adapter_load and entry.adapter_load.result():
                reason = f"its adapter could not be loaded: {failure}"
                self.host.report(Report(failed={entry.request.work.attempt: (FailureKind.INVALID, reason)}))
            else:
                self._submit(entry)

    def _give_out_pages(self) -> None:
        needed = {sequence.attempt: pieces for sequence, pieces in self._pages.admit().items()}
        preempted = [sequence.attempt for sequence in self._pages.evict()]
        if needed or preempted:
            self.host.report(Report(needed=needed, preempted=preempted))

    def _submit(self, entry: _Entry) -> None:
        entry.is_submitted, adapter = True, entry.request.work.adapter
        job = Job.of(entry.request, entry.connector, self._adapters.id_of(adapter) if adapter else 0)
        self._command(partial(self._core.add, job))

    def _command(self, call: Callable[[], None]) -> None:
        self._commands.append(call)
        self.host.changed()

    def _translate(self, news: CoreReport) -> Report:
        """Add to vLLM's news what follows from it for requests as we know them."""
        report, sampled = news.report, {attempt for attempt, _, _ in news.report.tokens}
        for attempt in {*sampled, *news.computed, *news.stalled, *news.received, *news.failed}:
            entry = self._entries.get(attempt)
            if entry is None:
                continue
            sequence = entry.request.sequence
            if sequence.duty is Duty.DECODE:
                if attempt in news.failed or attempt in news.stalled:
                    report.failed[attempt] = _KV_UNREAD
                elif not entry.has_read_kv:  # a prompt that was cached here has a token without a read
                    entry.has_read_kv = True
                    report.kv_read.append(attempt)
                continue
            sequence.computed = news.computed.get(attempt, news.stalled.get(attempt, sequence.computed))
            if attempt in news.failed:
                report.failed[attempt] = FailureKind.INTERNAL, "vLLM failed it"
            elif attempt in sampled:
                self._pages.release(sequence)
            elif attempt in news.stalled:
                self._note_stall(sequence, report)
            if remote := news.remotes.get(attempt):  # a decode node that has cached some of the blocks reads less
                size_bytes = self.ranks * self._core.layout.handoff_bytes(remote.remote_block_ids)
                report.kv_offers[attempt] = KvOffer([], True, msgspec.msgpack.encode(remote), size_bytes)
        return report

    def _note_stall(self, sequence: Sequence, report: Report) -> None:
        if sequence.pieces:
            self._pages.want(sequence)
        else:  # a decode node took it for its cached media, which has left the cache since
            report.preempted.append(sequence.attempt)
