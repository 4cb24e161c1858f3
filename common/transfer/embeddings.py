"""A pool of embeddings, as encoders hold them and as prefill receives them."""

from collections.abc import Iterator

import torch

from common.errors import StartupError
from common.scheduling.blocks import ROWS_PER_PAGE
from common.transfer.pages import Pages, runs


def pool_pages(size_bytes: int, width: int, dtype: torch.dtype) -> int:
    return max(1, size_bytes // (ROWS_PER_PAGE * width * dtype.itemsize))


class EmbeddingPool(Pages):
    def __init__(self, count: int, width: int, dtype: torch.dtype, device: torch.device, shared: bool = False) -> None:
        try:
            super().__init__(count, ROWS_PER_PAGE * width * dtype.itemsize, device, shared=shared)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot allocate the embedding pool; lower --embedding-cache-size: {error}") from error
        self.width = width
        self._rows = self.data.view(dtype).view(-1, width)

    def store(self, pages: list[int], embedding: torch.Tensor) -> None:
        for row, view in self.views(pages, slice(0, len(pages) * ROWS_PER_PAGE)):
            part = embedding[row : row + len(view)]
            view[: len(part)] = part
            view[len(part) :] = 0  # whole pages are sent, and this one held another request's image

    def views(self, pages: list[int], rows: slice) -> Iterator[tuple[int, torch.Tensor]]:
        """These rows of the embedding that lies in `pages`, in stretches, each with the number of its first."""
        for index, count in runs(pages):
            low, high = max(rows.start, index * ROWS_PER_PAGE), min(rows.stop, (index + count) * ROWS_PER_PAGE)
            if low < high:
                shift = (pages[index] - index) * ROWS_PER_PAGE
                yield low, self._rows[low + shift : high + shift]
