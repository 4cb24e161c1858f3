"""Features as they travel: 8-bit pixels or raw samples. Only the encode node normalises them.

That is a quarter of the bytes to hash, cache and send, and a spectrogram is computed only on a cache miss.
"""

from typing import Any

import numpy as np
import torch

from common.wire import Tensor


def as_features(values: torch.Tensor) -> Tensor:
    return Tensor(str(values.dtype).removeprefix("torch."), values.shape, values.contiguous().numpy().data)


def read_squares(features: list[Tensor], edge: int) -> torch.Tensor:
    for feature in features:
        if (feature.dtype, feature.shape) != ("uint8", [3, edge, edge]):
            raise ValueError(f"a picture must be uint8 of shape [3, {edge}, {edge}], not {feature}")
    return torch.from_numpy(np.stack([np.frombuffer(f.data, np.uint8) for f in features])).view(-1, 3, edge, edge)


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


def spectrograms(features: list[Tensor], extractor: Any) -> torch.Tensor:
    """Whisper's log-mel input for each window of samples, padded with silence to the full length."""
    for feature in features:
        if feature.dtype != "float32" or len(feature.shape) != 1 or not 0 < feature.shape[0] <= extractor.n_samples:
            raise ValueError(f"a sound must be 1 to {extractor.n_samples} samples in float32, not {feature}")
    windows = [np.frombuffer(feature.data, np.float32) for feature in features]
    out: torch.Tensor = extractor(windows, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    return out
