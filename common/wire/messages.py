"""The wire's structs. Field order is part of the format: only ever append."""

from enum import IntEnum
from typing import Annotated, Any

import msgspec

from common.wire.tensor import Tensor

# MessagePack integers span -2^63 to 2^64 - 1, so one bound completes each range.
I64 = Annotated[int, msgspec.Meta(le=2**63 - 1)]
U64 = Annotated[int, msgspec.Meta(ge=0)]

_FIRST_PAD_VALUE = 1_000_000
_PAD_VALUES_PER_MODALITY = 715_494_549


class Modality(IntEnum):
    IMAGE = 1
    VIDEO = 2
    AUDIO = 3

    def pad_value(self, item_hash: int) -> int:
        """The stand-in token id of an item with this hash."""
        return _FIRST_PAD_VALUE + (self - 1) * _PAD_VALUES_PER_MODALITY + item_hash % _PAD_VALUES_PER_MODALITY


class ShmTensorHandle(msgspec.Struct):
    shm_name: str
    shape: list[I64]
    dtype: str


class MultimodalDataItem(msgspec.Struct, array_like=True):
    modality: Modality
    hash: U64 | None = None
    pad_value: I64 | None = None
    offsets: list[tuple[I64, I64]] | None = None
    """Prompt positions that the item's rows fill, both ends inclusive."""
    feature: Tensor | None = None
    feature_shm: ShmTensorHandle | None = None
    model_specific_data: dict[str, Tensor] = {}
    encoded: Tensor | None = None
    encoded_deepstack: Tensor | None = None
    encode_handshake: dict[Any, Any] | None = None


class MultimodalInputs(msgspec.Struct, array_like=True):
    mm_items: list[MultimodalDataItem]
    im_token_id: I64 | None = None
    video_token_id: I64 | None = None
    mrope_positions: Tensor | None = None
    mrope_position_delta: Tensor | None = None
    mrope_position_delta_scalar: I64 | None = None
    mrope_position_delta_repeated_cache: Tensor | None = None


class EncodeRequest(msgspec.Struct, array_like=True, tag="EncodeRequest", kw_only=True):
    rid: str | list[str] | None = None
    http_worker_ipc: str | None = None
    request_id: str
    bootstrap_host: str
    bootstrap_port: I64
    bootstrap_room: U64
    items: list[MultimodalDataItem]
