"""Features as they travel. Adapters send 8-bit pixels or raw samples, which only the encode node normalises.

That is a quarter of the bytes to hash, cache and send, and a spectrogram is computed only on a cache miss.
"""

from typing import Any

import numpy as np
import torch

from common.identity import Features
from common.wire import Tensor

_MAX_ASPECT_RATIO = 200
_MAIN_NAME = "main_name"  # the named tensor that spells what the model calls the main one


def check_aspect_ratio(height: int, width: int) -> None:
    """Many processors scale the short side up, so a thin image would fill the memory."""
    if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
        raise ValueError(f"the model takes no image with an aspect ratio above {_MAX_ASPECT_RATIO}")


def as_tensor(values: torch.Tensor) -> Tensor:
    as_bytes = values.contiguous().view(-1).view(torch.uint8)
    return Tensor(str(values.dtype).removeprefix("torch."), values.shape, as_bytes.numpy().data)


def as_features(values: torch.Tensor) -> Features:
    return Features(as_tensor(values))


def named_features(tensors: dict[str, torch.Tensor]) -> Features:
    main = max(tensors, key=lambda name: (tensors[name].is_floating_point(), tensors[name].numel()))
    named = {name: as_tensor(tensor) for name, tensor in tensors.items() if name != main}
    return Features(as_tensor(tensors[main]), {**named, _MAIN_NAME: Tensor("uint8", [len(main)], main.encode())})


def read_named(features: Features) -> dict[str, torch.Tensor]:
    """What `named_features` was given, or nothing for an adapter's piece."""
    tensors = dict(features.named)
    if _MAIN_NAME not in tensors:
        return {}
    tensors[str(tensors.pop(_MAIN_NAME).data, "ascii")] = features.main
    return {name: read_tensor(tensor) for name, tensor in tensors.items()}


def read_tensor(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"a tower takes no {tensor}")
    if not tensor.data.nbytes:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.frombuffer(bytearray(tensor.data), dtype=dtype).view(tensor.shape)


def read_squares(features: list[Features], edge: int) -> torch.Tensor:
    squares = [each.main for each in features]
    for square in squares:
        if (square.dtype, square.shape) != ("uint8", [3, edge, edge]):
            raise ValueError(f"a picture must be uint8 of shape [3, {edge}, {edge}], not {square}")
    return torch.from_numpy(np.stack([np.frombuffer(s.data, np.uint8) for s in squares])).view(-1, 3, edge, edge)


def normalized(pixels: torch.Tensor, processor: Any) -> torch.Tensor:
    """Pixels [..., 3, H, W] as this image or video processor would hand them to the model."""
    out: torch.Tensor = processor.rescale_and_normalize(
        pixels,
        processor.do_rescale,
        processor.rescale_factor,
        processor.do_normalize,
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )
    return out


def spectrograms(features: list[Features], extractor: Any) -> torch.Tensor:
    """Whisper's log-mel input for each window of samples, padded with silence to the full length."""
    sounds = [each.main for each in features]
    for sound in sounds:
        if sound.dtype != "float32" or len(sound.shape) != 1 or not 0 < sound.shape[0] <= extractor.n_samples:
            raise ValueError(f"a sound must be 1 to {extractor.n_samples} samples in float32, not {sound}")
    windows = [np.frombuffer(sound.data, np.float32) for sound in sounds]
    out: torch.Tensor = extractor(windows, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    return out
