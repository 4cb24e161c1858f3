"""Runs the tower and writes its output into the embedding pool."""

import logging
from dataclasses import dataclass

import torch

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import exit_if_faulted, finish_work
from common.device.memory import gpu_bytes, is_out_of_memory
from common.device.sizing import encoder_pool_bytes
from common.errors import StartupError
from common.identity import Features
from common.models.family import family_of
from common.models.weight_cache import cached_weights
from common.models.weights import Weights
from common.transfer.embeddings import EmbeddingPool, pool_pages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodeJob:
    features: Features
    rows: int
    pages: list[int]


class EncodeRunner:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute, pool_bytes: int | None) -> None:
        if not checkpoint.has_tower:
            raise StartupError(f"{checkpoint.id.name} is text-only, so it needs no encode node")
        with cached_weights("towers", checkpoint, weights, compute):
            self._tower = family_of(checkpoint).tower(checkpoint, weights, compute)
        width, dtype = checkpoint.embedding_width, compute.dtype
        pool_bytes = pool_bytes or encoder_pool_bytes(width * dtype.itemsize, gpu_bytes(compute.device))
        self.pool = EmbeddingPool(pool_pages(pool_bytes, width, dtype), width, dtype, compute.device, shared=True)
        self._most_rows = 0

    def run(self, jobs: list[EncodeJob]) -> list[Exception | None]:
        """What went wrong with each job. A batch that fails is tried job by job, so a bad one fails alone."""
        if self.pool.device.type == "cuda" and (rows := sum(job.rows for job in jobs)) > self._most_rows:
            self._most_rows = rows
            torch.cuda.empty_cache()  # torch would keep the smaller steps' blocks too, in memory that a neighbour needs
        error = self._try(jobs)
        return [self._try([job]) for job in jobs] if error and len(jobs) > 1 else [error] * len(jobs)

    def _try(self, jobs: list[EncodeJob]) -> Exception | None:
        """The error is a new one, without the frames that would keep the failed batch's activations."""
        try:
            for job, embedding in zip(jobs, self._tower([job.features for job in jobs]), strict=True):
                if embedding.shape != (shape := (job.rows, self.pool.width)):
                    raise ValueError(f"the tower gave shape {list(embedding.shape)}, not {list(shape)}")
                self.pool.store(job.pages, embedding)
            finish_work(self.pool.device)
        except ValueError as error:
            return ValueError(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                rows = sum(job.rows for job in jobs)
                log.warning(
                    "no memory for %d rows: lower --encode-batch-rows, or a neighbour's --gpu-memory-share", rows
                )
                return RuntimeError(f"the encoder's GPU has no room for {rows} rows; send a smaller picture")
            log.exception("the tower failed")
            exit_if_faulted(self.pool.device)
            return RuntimeError(str(error))
        return None
