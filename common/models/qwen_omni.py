"""Qwen's omni models take the general route, but must be told the rate at which a video's frames were sampled."""

from typing import Any

from common.config.checkpoint import Checkpoint
from common.models.family import Clip, ProcessingSpec
from common.models.general_processor import GeneralProcessor


class OmniProcessor(GeneralProcessor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._config = checkpoint.config

    def rate_arguments(self, clip: Clip, frames: int, spec: ProcessingSpec) -> dict[str, Any]:
        if spec.options.fps:
            return {"fps": min(spec.options.fps, clip.fps)}
        rate = frames / clip.frame_count * clip.fps
        if self._config.model_type == "qwen3_omni_moe_thinker":  # which does not round its positions itself
            positions = self._config.position_id_per_seconds * self.reference.video_processor.temporal_patch_size
            rate = positions / max(1, round(positions / rate))
        return {"fps": rate}
