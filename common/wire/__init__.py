"""The multimodal wire format, byte-compatible with tokenspeed-wire 0.1.0. See docs/internals/wire.md."""

from common.wire.codec import Frame, WireError, decode, encode
from common.wire.messages import EncodeRequest, Modality, MultimodalDataItem, MultimodalInputs, ShmTensorHandle
from common.wire.tensor import Tensor

__all__ = [
    "EncodeRequest",
    "Frame",
    "Modality",
    "MultimodalDataItem",
    "MultimodalInputs",
    "ShmTensorHandle",
    "Tensor",
    "WireError",
    "decode",
    "encode",
]
