"""The names of models, of their LoRA adapters, and of the pieces that they encode."""

from dataclasses import dataclass, field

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


class Adapter(msgspec.Struct, frozen=True):
    """A LoRA adapter that a request's KV and tokens depend on. Its embeddings do not."""

    source: str
    revision: str | None
    """The hub's commit."""
    digest: str
    """Of its config and all its weights."""


@dataclass(frozen=True)
class Features:
    """All that a tower gets of a piece."""

    main: Tensor
    """The pixels or the sound. It may go through shared memory."""
    named: dict[str, Tensor] = field(default_factory=dict)
    """Such as sizes, grids and masks. They go in the wire's `model_specific_data`."""

    @property
    def size_bytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in (self.main, *self.named.values()))


def piece_key(model: ModelId, modality: Modality, features: Features, salt: bytes = b"") -> bytes:
    """The cache key of a piece. It hashes the processor's output, so it covers the processor's settings."""
    tensors = [("", features.main), *sorted(features.named.items())]
    forms = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors]
    digest = blake3(msgspec.msgpack.encode([model, modality, forms, salt]))
    for _, tensor in tensors:
        digest.update(tensor.data)
    return digest.digest()
