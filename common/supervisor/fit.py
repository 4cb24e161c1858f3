"""Keeps a model that is loaded at run time from taking the memory of those that are serving."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from common.config.checkpoint import Checkpoint
from common.config.resources import free_memory_bytes, usable_memory_bytes
from common.config.settings import USUAL_EMBEDDING_BYTES, EmbeddingSettings, KvSettings, NodeSettings
from common.errors import StartupError
from common.models.weight_cache import mapped_weight_bytes
from common.supervisor.abort import aborting_after

_RESERVE_SHARE = 0.03
_WATCH_PERIOD_S = 0.05
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def check_fit(settings: NodeSettings, checkpoint: Checkpoint) -> None:
    """On a CPU, pools take memory only as they fill, so one that is too large would fail much later."""
    needs = {}
    if isinstance(settings, KvSettings):
        needs["weights"] = sum(path.stat().st_size for path in checkpoint.weight_paths)
        needs["kv_cache_size"] = (settings.kv_cache_size or 0) * settings.tensor_parallel_size
    if isinstance(settings, EmbeddingSettings) and checkpoint.has_tower:
        needs["embedding_cache_size"] = settings.embedding_cache_size or USUAL_EMBEDDING_BYTES
    if sum(needs.values()) > (free := max(0, free_memory_bytes() - mapped_weight_bytes())):
        listed = ", ".join(f"{name} {size / 2**30:.1f} GiB" for name, size in needs.items())
        raise StartupError(f"it does not fit in the {free / 2**30:.1f} GiB of free memory: {listed}")


@asynccontextmanager
async def aborting_on_low_memory() -> AsyncIterator[None]:
    """Give up when memory runs low. If it runs out too fast for that, have the kernel pick this process."""

    async def watch() -> None:
        while free_memory_bytes() > _RESERVE_SHARE * usable_memory_bytes():  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_PERIOD_S)

    former = _swap_oom_score("1000")
    error = StartupError("it does not fit: memory ran low while it was loading")
    async with aborting_after(watch, error):
        yield
    _swap_oom_score(former)


def _swap_oom_score(score: str) -> str:
    with suppress(OSError):  # not Linux
        former = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text(score)
        return former
    return score
