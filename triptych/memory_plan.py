"""Chooses the layout of a local cluster on GPUs, and each node's part of their memory. It is pure.

A language node gets a share of its GPUs, and not the sizes of its pools. It measures what is left of that share once
it has loaded, so an estimate that is off changes its KV, and does not make it run out of memory.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from common.config.settings import GPU_CHUNK_TOKENS, EngineName
from common.device.sizing import (
    GIB,
    PROMPTS_IN_A_STEP,
    STAGING_BYTES,
    VLLM_BYTES,
    Pools,
    encoder_pool_bytes,
    process_bytes,
    sampling_bytes,
    step_reserve_bytes,
)
from common.errors import StartupError
from common.rpc.protocol import Role
from common.rpc.rooms import Transport
from decode_node.settings import LOCAL_CHUNK_TOKENS
from encode_node.settings import GPU_BATCH
from triptych.footprint import Footprint
from triptych.settings import UpSettings

_AMPLE_TOKENS, _LEAST_TOKENS = 32_768, 2048
_COUNT_BYTES = 4
_UNKNOWN_ENCODER_SHARE, _UNKNOWN_ENCODERS_SHARE = 0.15, 0.45
_SHARE_STEPS = 10_000


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    """As a process that has its context there finds it."""
    has_bfloat16: bool = True


class StepSizes(NamedTuple):
    """These are settings."""

    chunk_tokens: int
    max_batch: int
    encode_batch: int


class Memory(NamedTuple):
    """A node's bytes on each of its GPUs."""

    weights: int = 0
    overhead: int = 0
    activations: int = 0
    embeddings: int = 0
    kv: int = 0


@dataclass(frozen=True)
class NodePlan:
    role: Role
    gpus: tuple[Gpu, ...]
    memory: Memory
    flags: dict[str, float]
    kv_tokens: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    nodes: list[NodePlan]
    context: int
    """The longest sequence that every node holds. 0 if the model is unknown."""
    fits: bool


_Placement = list[tuple[Role, tuple[Gpu, ...]]]


def plan_memory(model: Footprint | None, gpus: list[Gpu], settings: UpSettings, encoders: int) -> MemoryPlan:
    """The first layout and step sizes that leave an ample context, or else those that leave the longest."""
    plans = []
    for placement in _placements(gpus, settings, encoders):
        for sizes in _step_sizes(settings):
            if model is None:
                return _plan_unknown(placement, settings)
            plans.append(_Planner(model, settings, sizes, placement).plan())
            if plans[-1].context >= _wanted_tokens(_AMPLE_TOKENS, model, settings):
                return plans[-1]
    return max(reversed(plans), key=lambda plan: plan.context)


def budget_bytes(gpu: Gpu, settings: UpSettings) -> int:
    """What the nodes may fill together. A desktop may grow, and a registry's models need room too."""
    spare = min(GIB, (gpu.total_bytes - gpu.free_bytes) // 2)
    share = settings.gpu_memory_share if "gpu_memory_share" in settings.model_fields_set or settings.registry else 1
    return max(0, min(gpu.free_bytes - spare, int(share * gpu.total_bytes)))


def _budget_beside_readers(gpu: Gpu, placement: _Placement, settings: UpSettings) -> int:
    """A process that reads a pool on another GPU through torch's CUDA IPC makes a context there, and gathers there."""
    here, reading = {role for role, group in placement if gpu in group}, set[Role]()
    if settings.transport in (Transport.AUTO, Transport.SHM):
        if Role.ENCODE in here:
            reading |= {Role.PREFILL, Role.WORKER}
        if here & {Role.PREFILL, Role.WORKER} and settings.engine is EngineName.TORCH:  # vLLM moves KV by NIXL
            reading |= {Role.DECODE, Role.WORKER}
    readers = sum(each != gpu for role, group in placement if role in reading for each in group)
    return max(0, budget_bytes(gpu, settings) - readers * (process_bytes(gpu.total_bytes) + STAGING_BYTES))


def _placements(gpus: list[Gpu], settings: UpSettings, encoders: int) -> Iterator[_Placement]:
    """Language nodes take the roomiest GPUs in turn: all at first, then fewer. Encoders get those that are left.

    Else they join prefill or the workers, because an encoder beside decode would make tokens wait. Unless the operator
    has said how many, there is one for each of those GPUs, so that the fleet can follow the traffic.
    """
    groups = _groups(gpus, settings.tensor_parallel_size)
    for count in range(len(groups), 0, -1):
        counts = settings.language_nodes if settings.names_layout else {Role.WORKER: count}
        roles = [role for role in (Role.PREFILL, Role.WORKER, Role.DECODE) for _ in range(counts.get(role, 0))]
        models = list(zip(roles, cycle(groups[:count])))
        taken = {gpu for _, group in models for gpu in group}
        spare = [gpu for gpu in sorted(gpus, key=lambda gpu: -_room_gib(gpu)) if gpu not in taken]
        shared = list(dict.fromkeys(gpu for role, group in models if role is roles[0] for gpu in group))
        if encoders and set(roles) == {Role.WORKER} and "encode" not in settings.model_fields_set:
            if spare:
                yield [(Role.ENCODE, (gpu,)) for gpu in spare[: len(roles)]] + models
            if len(roles) > 1:
                yield [(Role.ENCODE, group[:1]) for group in groups[: min(count, len(roles))]] + models
        for homes in filter(None, (spare, shared)):
            yield [(Role.ENCODE, (homes[index % len(homes)],)) for index in range(encoders)] + models


def _groups(gpus: list[Gpu], ranks: int) -> list[tuple[Gpu, ...]]:
    """The ranks of a node take neighbouring GPUs."""
    runs = [tuple(gpus[first : first + ranks]) for first in range(len(gpus) - ranks + 1)]
    groups: list[tuple[Gpu, ...]] = []
    for run in sorted(runs, key=lambda run: -min(map(_room_gib, run))):
        if run[-1].index - run[0].index == ranks - 1 and not any(gpu in group for group in groups for gpu in run):
            groups.append(run)
    if not groups:
        raise StartupError(f"--tensor-parallel-size {ranks} needs that many GPUs in a row, but there are {len(gpus)}")
    return groups


def _room_gib(gpu: Gpu) -> int:
    """Coarse, so that GPUs of a kind keep their order."""
    return round(gpu.free_bytes / GIB)


def _step_sizes(settings: UpSettings) -> Iterator[StepSizes]:
    """From the defaults down, but for those that the operator has set."""
    named = {
        name: value for name in settings.model_fields_set & {*StepSizes._fields} if (value := getattr(settings, name))
    }
    for divisor in (1, 2, 4, 8):
        defaults = GPU_CHUNK_TOKENS, settings.max_batch, GPU_BATCH
        yield StepSizes(*(size // divisor for size in defaults))._replace(**named)


def _wanted_tokens(tokens: int, model: Footprint, settings: UpSettings) -> int:
    return max(1, min(tokens, model.context, _named_kv_tokens(model, settings) or tokens))


def _named_kv_tokens(model: Footprint, settings: UpSettings) -> int | None:
    return settings.kv_cache_size and math.ceil(settings.kv_cache_size / _kv_per_token(model, settings))


def _kv_per_token(model: Footprint, settings: UpSettings) -> int:
    """On one rank. Ranks beyond the KV heads hold copies."""
    return math.ceil(model.kv_per_token / min(settings.tensor_parallel_size, model.kv_heads))


def _share(sizes: dict[Gpu, int]) -> float:
    """One for all ranks, within each GPU's size."""
    return max(1, min(size * _SHARE_STEPS // gpu.total_bytes for gpu, size in sizes.items())) / _SHARE_STEPS


def _plan_unknown(placement: _Placement, settings: UpSettings) -> MemoryPlan:
    """Encoders get a fixed part of their GPU, and language nodes equal parts of the rest."""

    def part_bytes(gpu: Gpu) -> int:
        roles = [role for role, group in placement if gpu in group]
        encoders = roles.count(Role.ENCODE)
        left = 1 - min(_UNKNOWN_ENCODERS_SHARE, _UNKNOWN_ENCODER_SHARE * encoders)
        return int(_budget_beside_readers(gpu, placement, settings) * left / (len(roles) - encoders))

    def flags(role: Role, group: tuple[Gpu, ...]) -> dict[str, float]:
        return {} if role is Role.ENCODE else {"gpu_memory_share": _share({gpu: part_bytes(gpu) for gpu in group})}

    return MemoryPlan([NodePlan(role, group, Memory(), flags(role, group)) for role, group in placement], 0, True)


@dataclass(frozen=True)
class _Planner:
    """For one placement and one set of step sizes. The language nodes of a GPU get equally many tokens."""

    model: Footprint
    settings: UpSettings
    sizes: StepSizes
    placement: _Placement

    def plan(self) -> MemoryPlan:
        gpus = {gpu for _, group in self.placement for gpu in group}
        context = min(self.model.context, *(self._most_tokens(gpu, None) for gpu in gpus))
        least = _wanted_tokens(_LEAST_TOKENS, self.model, self.settings)
        rows = self._encoder_rows(max(context, least))
        tokens = {gpu: self._most_tokens(gpu, rows) for gpu in gpus}
        nodes = [
            self._encoder_plan(group[0], rows)
            if role is Role.ENCODE
            else self._language_plan(role, group, tokens, rows)
            for role, group in self.placement
        ]
        context = min(context, *(node.kv_tokens for node in nodes if node.role is not Role.ENCODE))
        return MemoryPlan(nodes, context, context >= least)

    def _most_tokens(self, gpu: Gpu, rows: int | None) -> int:
        """Beside encoders with steps of so many rows, or of as many as the tokens allow. 0 if named KV cannot fit."""

        def size_bytes(tokens: int) -> int:
            sizes = self._sizes_on(gpu, tokens, rows or self._encoder_rows(tokens))
            return sum(size for _, size in sizes)

        budget = _budget_beside_readers(gpu, self.placement, self.settings)
        if named := _named_kv_tokens(self.model, self.settings):
            return named if size_bytes(named) <= budget else 0
        most = max(self.model.context, budget // _kv_per_token(self.model, self.settings))
        return bisect_right(range(1, most + 1), budget, key=size_bytes)

    def _sizes_on(self, gpu: Gpu, tokens: int, rows: int) -> list[tuple[Role, int]]:
        return [
            (role, sum(self._encoder(gpu, rows) if role is Role.ENCODE else self._language(role, gpu, tokens)))
            for role, group in self.placement
            if gpu in group
        ]

    def _encoder_rows(self, context: int) -> int:
        """The most in a step. No piece is longer than the context, and one beyond a batch's rows runs alone."""
        largest, batch = self.model.tower.largest_piece_rows if self.model.tower else 0, self.settings.encode_batch_rows
        is_named = "encode_batch_rows" in self.settings.model_fields_set
        return max(min(context, largest), batch if is_named else min(context, batch))

    def _encoder(self, gpu: Gpu, rows: int) -> Memory:
        if not (tower := self.model.tower):  # it waits for a model from the registry
            return Memory()
        batch = self.sizes.encode_batch * tower.activations_per_piece + rows * tower.activations_per_row
        return Memory(
            weights=tower.weights,
            overhead=process_bytes(gpu.total_bytes),
            activations=tower.activations_per_step + batch,
            embeddings=self.settings.embedding_cache_size or encoder_pool_bytes(tower.row, gpu.total_bytes),
        )

    def _language(self, role: Role, gpu: Gpu, tokens: int) -> Memory:
        model, settings, ranks = self.model, self.settings, self.settings.tensor_parallel_size
        streams = 0 if role is Role.PREFILL else self.sizes.max_batch
        step_tokens = streams + (LOCAL_CHUNK_TOKENS if role is Role.DECODE else self.sizes.chunk_tokens)
        logits = (streams + PROMPTS_IN_A_STEP) * model.vocabulary
        step = max(step_tokens * model.activations_per_token // ranks, sampling_bytes(logits))
        libraries = process_bytes(gpu.total_bytes) + (VLLM_BYTES if settings.engine is EngineName.VLLM else 0)
        pools = Pools(model.tower.row if model.tower and role is not Role.DECODE else 0, settings.embedding_cache_size)
        return Memory(
            weights=model.weights // ranks,
            overhead=libraries + logits * _COUNT_BYTES,
            activations=step_reserve_bytes(step),
            embeddings=pools.embedding_bytes(min(model.context, tokens), tokens),
            kv=tokens * _kv_per_token(model, settings),
        )

    def _encoder_plan(self, gpu: Gpu, rows: int) -> NodePlan:
        tower, flags = self.model.tower, dict[str, float]()
        if tower and tower.activations_per_row:
            flags["encode_batch_rows"] = min(rows, self.settings.encode_batch_rows)
        elif tower and tower.activations_per_piece:
            flags["encode_batch"] = self.sizes.encode_batch
        return NodePlan(Role.ENCODE, (gpu,), self._encoder(gpu, rows), flags)

    def _language_plan(self, role: Role, group: tuple[Gpu, ...], tokens: dict[Gpu, int], rows: int) -> NodePlan:
        def part_bytes(gpu: Gpu) -> int:
            """All that the encoders leave is given out, in proportion to the needs."""
            sizes = self._sizes_on(gpu, tokens[gpu], rows)
            encoders = sum(size for each, size in sizes if each is Role.ENCODE)
            needs = sum(size for _, size in sizes) - encoders
            budget = _budget_beside_readers(gpu, self.placement, self.settings)
            return max(0, budget - encoders) * dict(sizes)[role] // needs

        share, kv_tokens = _share({gpu: part_bytes(gpu) for gpu in group}), min(tokens[gpu] for gpu in group)
        smallest = min(group, key=lambda gpu: gpu.total_bytes)
        if not self.settings.kv_cache_size:  # the share of unequal GPUs may come to less than the smallest has
            within = share * smallest.total_bytes
            kv_tokens = bisect_right(
                range(1, kv_tokens + 1), within, key=lambda n: sum(self._language(role, smallest, n))
            )
        flags = {"gpu_memory_share": share, "chunk_tokens": self.sizes.chunk_tokens, "max_batch": self.sizes.max_batch}
        return NodePlan(role, group, self._language(role, smallest, kv_tokens), flags, kv_tokens)
