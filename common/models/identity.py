"""The names of models and of the pieces that they encode."""

import msgspec
from blake3 import blake3

from common.wire import Modality, Tensor


class ModelId(msgspec.Struct, frozen=True):
    name: str
    revision: str

    def __str__(self) -> str:
        return f"{self.name}@{self.revision[:12]}"


def piece_key(model: ModelId, modality: Modality, feature: Tensor) -> bytes:
    """The cache key of a piece. It hashes the processor's output, so it covers the processor's settings."""
    digest = blake3(msgspec.msgpack.encode([model, modality, feature.dtype, feature.shape]))
    return digest.update(feature.data).digest()
