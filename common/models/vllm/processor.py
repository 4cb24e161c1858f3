"""Calls vLLM's processor on one item at a time, which is then one piece."""

import copy
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec

from common.config.checkpoint import Checkpoint
from common.errors import UnsupportedModelError
from common.models.family import Clip, Interleaving, ProcessedItem, ProcessedPiece, ProcessingSpec
from common.models.frames import FrameSampler
from common.models.vllm.chat import find_chat, find_marker
from common.models.vllm.inputs import pack
from common.models.whole_items import DEFAULT_WINDOW_S, VideoOptions, WholeItemProcessor, framed, unframed
from common.wire import Modality


class VllmProcessor(WholeItemProcessor):
    options = VideoOptions
    adds_special_tokens = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        """`dry_run.checked` finds the placeholders."""
        self._hf_config = checkpoint.config
        self._config = config = ModelConfig(
            model=str(checkpoint.folder), trust_remote_code=checkpoint.trusts_code, dtype="float32"
        )
        if not config.is_multimodal_model or config.is_encoder_decoder:
            raise UnsupportedModelError("vLLM has no decoder-only multimodal model for it")
        self._model_class, self._local = get_model_cls(config), threading.local()
        self._tokenizer = checkpoint.load_tokenizer()
        info = self._processor.info
        known = [modality for modality in Modality if modality.name.lower() in info.supported_mm_limits]
        candidates = {modality: self._marker_candidates(modality) for modality in known}
        self.reference = find_chat(config, copy.deepcopy(self._tokenizer), candidates)
        markers = {modality: find_marker(self.reference, modality, candidates[modality]) for modality in known}
        self.markers = {modality: marker for modality, marker in markers.items() if marker}
        self.placeholders, self.lacking = [], {}
        self.frames = FrameSampler()
        if Modality.AUDIO in self.markers:
            self.sample_rate = int(info.data_parser.audio_resampler.target_sr)
            self.window_samples = DEFAULT_WINDOW_S * self.sample_rate

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        return _within(spec, self.item(Modality.IMAGE, self.as_image(picture, spec)))

    def process_frames(
        self, clip: Clip, frames: list[torch.Tensor], indices: list[int], spec: ProcessingSpec
    ) -> ProcessedItem:
        return _within(spec, self.item(Modality.VIDEO, as_video(clip, frames, indices)))

    def process_window(self, window: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        return self.item(Modality.AUDIO, window.numpy())

    def call(self, token_ids: list[int], modality: Modality, media: list[Any]) -> tuple[list[int], list[Any]]:
        """The prompt that vLLM makes of these tokens, and its items as a vLLM model gets them."""
        kind, processor = modality.name.lower(), self._processor
        out = processor(token_ids, processor.info.parse_mm_data({kind: media}))
        found = zip(out["mm_kwargs"][kind], out["mm_hashes"][kind], out["mm_placeholders"][kind], strict=True)
        return out["prompt_token_ids"], [MultiModalFeatureSpec(data, kind, key, place) for data, key, place in found]

    def item(self, modality: Modality, media: Any) -> ProcessedItem:
        tokenizer = self._processor.info.get_tokenizer()
        prompt = tokenizer.encode(framed(self.markers[modality]), add_special_tokens=False)
        token_ids, (feature,) = self.call(prompt, modality, [media])
        if not (runs := row_runs(feature)):
            raise ValueError("the model's processor makes no rows of it")
        first, stop = runs[0].start, runs[-1].stop
        positions = self.positions(token_ids, [feature])
        piece = ProcessedPiece(
            pack(feature.data),
            sum(map(len, runs)),
            None if positions is None else positions[:, first:stop] - first,
            Interleaving(token_ids[first:stop], [range(run.start - first, run.stop - first) for run in runs]),
        )
        text = tokenizer.decode(token_ids[: first + 1] + token_ids[stop:], clean_up_tokenization_spaces=False)
        return ProcessedItem(unframed(text), [piece])

    def positions(self, token_ids: list[int], features: list[Any]) -> NDArray[np.int64] | None:
        """For M-RoPE. vLLM computes them in a method of the model, from its config alone."""
        if not self._config.uses_mrope:
            return None
        model = object.__new__(self._model_class)
        vars(model)["config"] = self._hf_config
        return np.asarray(model.get_mrope_input_positions(token_ids, features)[0], np.int64)

    def numbered_marker(self, modality: Modality, number: int) -> str:
        """What vLLM would write for a chat's item of this number, from 1."""
        own = self._model_class.get_placeholder_str
        kind, marker = modality.name.lower(), self.markers[modality]
        return str(own(kind, number)) if own(kind, 1) == marker else marker

    @property
    def _processor(self) -> Any:
        """Each thread has its own, because a call changes the settings of its tokenizer."""
        if not hasattr(self._local, "processor"):
            tokenizer = copy.deepcopy(self._tokenizer)
            self._local.processor = MULTIMODAL_REGISTRY.create_processor(self._config, tokenizer=tokenizer)
        return self._local.processor

    def _marker_candidates(self, modality: Modality) -> list[str]:
        kind = modality.name.lower()
        own = self._model_class.get_placeholder_str(kind, 1)
        token = self._tokenizer.added_tokens_decoder.get(getattr(self._hf_config, f"{kind}_token_id", None))
        return [str(each) for each in (own, token) if each]


def row_runs(feature: Any) -> list[range]:
    return [range(first, last + 1) for first, last in feature.mm_position.extract_embeds_range()]


def as_video(clip: Clip, frames: list[torch.Tensor], indices: list[int]) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    metadata = {
        "total_num_frames": clip.frame_count,
        "fps": clip.fps,
        "duration": clip.frame_count / clip.fps,
        "video_backend": "pyav",
        "frames_indices": indices,
        "do_sample_frames": False,
    }
    return torch.stack(frames).permute(0, 2, 3, 1).contiguous().numpy(), metadata


def _within(spec: ProcessingSpec, item: ProcessedItem) -> ProcessedItem:
    spec.require(sum(piece.rows for piece in item.pieces))
    return item
