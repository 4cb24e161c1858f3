"""Runs the tower and writes its output into the embedding pool."""

import logging
from dataclasses import dataclass

import torch

from common.engine.compute import Compute
from common.errors import StartupError
from common.models.checkpoint import Checkpoint
from common.models.weights import Weights
from common.transfer.pages import EMBEDDING_ROWS_PER_PAGE, Pages
from common.wire import Tensor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    features: Tensor
    rows: int
    pages: list[int]


class EncodeRunner:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute, pool_bytes: int) -> None:
        if not checkpoint.has_tower:
            raise StartupError(f"{checkpoint.id.name} is text-only, so it needs no encode node")
        self._tower = checkpoint.family.tower(checkpoint, weights, compute)
        self._width = checkpoint.embedding_width
        page_bytes = EMBEDDING_ROWS_PER_PAGE * self._width * compute.dtype.itemsize
        self.pool = Pages(max(1, pool_bytes // page_bytes), page_bytes, torch.device("cpu"), shared=True)
        self._rows = self.pool.data.view(compute.dtype).view(-1, EMBEDDING_ROWS_PER_PAGE, self._width)

    def run(self, jobs: list[Job]) -> list[Exception | None]:
        """What went wrong with each job. A batch that fails is tried job by job, so a bad one fails alone."""
        try:
            for job, embedding in zip(jobs, self._tower([job.features for job in jobs]), strict=True):
                self._store(job, embedding.cpu())
        except Exception as error:
            if len(jobs) > 1:
                return [self.run([job])[0] for job in jobs]
            if not isinstance(error, ValueError):
                log.exception("the tower failed")
            return [error]
        return [None] * len(jobs)

    def _store(self, job: Job, embedding: torch.Tensor) -> None:
        if embedding.shape != (job.rows, self._width):
            raise ValueError(f"the tower gave shape {list(embedding.shape)}, not [{job.rows}, {self._width}]")
        for page, rows in zip(job.pages, embedding.split(EMBEDDING_ROWS_PER_PAGE), strict=True):
            self._rows[page, : len(rows)] = rows
            self._rows[page, len(rows) :] = 0  # whole pages are sent, and this one held another request's image
