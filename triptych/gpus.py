"""Which GPU each node of a local cluster gets, and how much of its memory."""

import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

from common.errors import StartupError
from common.rpc.protocol import Role

_ENCODER_SHARE, _MAX_ENCODERS_SHARE = 0.15, 0.45


@dataclass(frozen=True)
class GpuShare:
    gpu: int
    """The first, for a node with several ranks."""
    share: float


def usable_gpus(device: str, ranks: int) -> range:
    if first := device.partition(":")[2]:
        return range(int(first), int(first) + ranks)
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):  # torch takes seconds to load
        return range(0)
    import torch

    return range(torch.cuda.device_count())


def assign_gpus(gpus: range, counts: dict[Role, int], ranks: int, share: float) -> dict[Role, list[GpuShare]]:
    """Language models take GPUs in turn. Encoders get those that are left, or else join prefill or the workers.

    An encoder on a GPU of its own would mostly idle, and one beside decode would make tokens wait.
    """
    groups = [gpus[first : first + ranks] for first in range(0, len(gpus) - ranks + 1, ranks)]
    if not groups:
        raise StartupError(f"--tensor-parallel-size {ranks} needs that many GPUs, but there are {len(gpus)}")
    in_turn = cycle(groups)
    prefill, workers, decode = (
        list(islice(in_turn, counts.get(role, 0))) for role in (Role.PREFILL, Role.WORKER, Role.DECODE)
    )
    models = prefill + workers + decode
    sharers = Counter(gpu for group in models for gpu in group)
    homes = [gpu for gpu in gpus if gpu not in sharers] or sorted(
        {gpu for group in prefill or workers for gpu in group}
    )
    encoders = [homes[index % len(homes)] for index in range(counts[Role.ENCODE])]

    def gpu_share(group: range) -> GpuShare:
        taken = max(min(_MAX_ENCODERS_SHARE, _ENCODER_SHARE * encoders.count(gpu)) for gpu in group)
        return GpuShare(group[0], round(share * (1 - taken) / sharers[group[0]], 3))

    return {
        Role.ENCODE: [GpuShare(gpu, _ENCODER_SHARE) for gpu in encoders],
        Role.PREFILL: list(map(gpu_share, prefill)),
        Role.DECODE: list(map(gpu_share, decode)),
        Role.WORKER: list(map(gpu_share, workers)),
    }
