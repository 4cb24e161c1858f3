"""Qwen2-Audio: each window of up to 30 s is a piece, with 25 rows a second."""

from collections.abc import Iterator

import torch
from torch.nn.functional import gelu

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.models.family import Family, ProcessedItem, ProcessedPiece, ProcessingSpec, Processor
from common.models.features import as_features, spectrograms
from common.models.towers import load_parts
from common.models.weights import Weights
from common.wire import Modality


def _steps(samples: int, hop: int) -> int:
    """The length after the convolutions. Pooling halves it again."""
    return -(-samples // (2 * hop))


class Qwen2AudioProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.markers = {Modality.AUDIO: self.reference.audio_token}
        self.placeholders = [self.reference.audio_token]
        self.sample_rate = self.reference.feature_extractor.sampling_rate
        self.window_samples = self.reference.feature_extractor.n_samples

    def process_audio(self, windows: Iterator[torch.Tensor], spec: ProcessingSpec) -> ProcessedItem:
        pieces = []
        for window in windows:
            rows = _steps(len(window), self.reference.feature_extractor.hop_length) // 2
            if not rows:
                raise ValueError(f"its {len(window) / self.sample_rate:.3f} s are too short for the model")
            pieces.append(ProcessedPiece(as_features(window), rows))
            spec.require(sum(piece.rows for piece in pieces))
        return ProcessedItem(self.reference.audio_token * len(pieces), pieces)


class Qwen2AudioTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        self._model = load_parts(checkpoint, weights, compute, "audio_tower", "multi_modal_projector")
        self._extractor = checkpoint.processor.feature_extractor
        self._compute = compute

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        mels = upload(spectrograms(features, self._extractor), self._compute.device).to(self._compute.activation_dtype)
        return [self._encode(mel, each.main.shape[0]) for mel, each in zip(mels, features, strict=True)]

    def _encode(self, mel: torch.Tensor, samples: int) -> torch.Tensor:
        """The reference masks the padding. Cutting it off gives the same rows, and a short sound costs less."""
        tower, steps = self._model.audio_tower, _steps(samples, self._extractor.hop_length)
        x = gelu(tower.conv2(gelu(tower.conv1(mel[None, :, : 2 * steps + 2]))))
        x = x.transpose(1, 2)[:, :steps] + tower.embed_positions.weight[:steps]
        for layer in tower.layers:
            x = layer(x, None)
        rows: torch.Tensor = self._model.multi_modal_projector(tower.layer_norm(tower.avg_pooler(x[0].T).T))
        return rows


FAMILY = Family(Qwen2AudioTower, Qwen2AudioProcessor)
