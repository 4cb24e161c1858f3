"""The names of models and of the pieces that they encode."""

import msgspec
from blake3 import blake3

from common.wire import Modality, Tensor


class ModelId(msgspec.Struct, frozen=True):
    name: str
    revision: str
    """The hub's commit, or a digest of the folder."""
    label: str = ""
    """What the registry calls this revision."""

    @property
    def public_revision(self) -> str:
        return self.label or self.revision

    def __str__(self) -> str:
        return f"{self.name}@{self.label or self.revision[:12]}"


def piece_key(model: ModelId, modality: Modality, feature: Tensor, salt: bytes = b"") -> bytes:
    """The cache key of a piece. It hashes the processor's output, so it covers the processor's settings."""
    digest = blake3(msgspec.msgpack.encode([model, modality, feature.dtype, feature.shape, salt]))
    return digest.update(feature.data).digest()
