"""What an adapter file provides, as its `FAMILY`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from PIL.Image import Image

from common.engine.compute import Compute
from common.models.checkpoint import Checkpoint
from common.models.weights import Weights
from common.wire import Tensor


@dataclass(frozen=True)
class Cut:
    """A media item, cut into the smallest pieces that the tower encodes alone."""

    text: str
    """What replaces the item's marker in the prompt. It holds the marker once for each piece."""
    pieces: list[tuple[Tensor, int]]
    """Each piece's features, and the number of rows in its embedding."""


class Processor(Protocol):
    """The router's half of a multimodal family. Its methods run in worker threads."""

    marker: str
    """The token that the chat template writes for an image."""
    tokenizer: Any
    chat_template: str | None

    def options(self, kwargs: Mapping[str, Any], low_detail: bool) -> dict[str, Any]:
        """Check a request's `mm_processor_kwargs` against an allow-list. Raises ValueError."""

    def cut_image(self, image: Image, options: Mapping[str, Any]) -> Cut: ...


class Tower(Protocol):
    """The encode node's half."""

    def __call__(self, features: list[Tensor]) -> list[torch.Tensor]:
        """One embedding for each piece. Raises ValueError for features of the wrong form."""


@dataclass(frozen=True)
class Family:
    decoder_prefix: str
    """What precedes `layers.0` in the names of the language model's weights."""
    processor: Callable[[Checkpoint], Processor] | None = None
    tower: Callable[[Checkpoint, Weights, Compute], Tower] | None = None
