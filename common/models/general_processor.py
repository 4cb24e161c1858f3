"""The processor of a model with no adapter. It calls the model's own on one item at a time, which is then one piece."""

import copy
import inspect
import re
import threading
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from common.config.checkpoint import Checkpoint
from common.errors import UnsupportedModelError
from common.models.family import Clip, Interleaving, ProcessedItem, ProcessedPiece, ProcessingSpec
from common.models.features import named_features
from common.models.frames import FrameSampler, makers_pixel_cap
from common.models.general_tower import placeholder_types
from common.models.markers import audio_processor_of, find_markers
from common.models.pretrained import rope_index_of, without_weights
from common.models.whole_items import DEFAULT_WINDOW_S, VideoOptions, WholeItemProcessor, framed, unframed
from common.wire import Modality

_ROUNDING = 0.01  # of positions in float32

_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Tiles = Annotated[int, msgspec.Meta(ge=1, le=64)]


class _Options(VideoOptions):
    """Those that bound a processor's work. It must know the ones that are set."""

    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    size: dict[Literal["shortest_edge", "longest_edge"], _Pixels] | None = None
    max_soft_tokens: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = None
    max_patches: _Tiles | None = None
    max_tiles: _Tiles | None = None
    crop_to_patches: bool | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None


class _RecordingTokenizer:
    """Stands in for the processor's tokenizer during one call, and keeps the text that it is given."""

    def __init__(self, tokenizer: Any, lock: threading.Lock) -> None:
        self._tokenizer, self._lock, self.texts = tokenizer, lock, list[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        self.texts += [text] if isinstance(text, str) else text
        with self._lock:  # a call sets its padding and truncation
            return self._tokenizer(text, **options)


class GeneralProcessor(WholeItemProcessor):
    options = _Options

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._tokenizer, self._lock = copy.deepcopy(self.reference.tokenizer), threading.Lock()
        added = self._tokenizer.added_tokens_decoder
        self._placeholder_ids = [token for token in placeholder_types(checkpoint.config) if token in added]
        self.placeholders = [added[token].content for token in self._placeholder_ids]
        self.markers = find_markers(self.reference, checkpoint.config)
        self._rope_index = rope_index_of(without_weights(checkpoint))
        if Modality.VIDEO in self.markers:
            self.frames = FrameSampler(self.reference.video_processor)
        if Modality.AUDIO in self.markers:
            sounds = audio_processor_of(self.reference)
            longest_s = getattr(self.reference, "max_audio_len", None) or getattr(sounds, "chunk_length", None)
            self.sample_rate = sounds.sampling_rate
            self.window_samples = int((longest_s or DEFAULT_WINDOW_S) * self.sample_rate)

    def process_image(self, picture: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        image = self.as_image(picture, spec)
        return self.item(Modality.IMAGE, spec, images=[[image]], **self._settings("image_processor", spec.options))

    def process_frames(
        self, clip: Clip, frames: list[torch.Tensor], indices: list[int], spec: ProcessingSpec
    ) -> ProcessedItem:
        settings = self._settings("video_processor", spec.options) if Modality.IMAGE not in self.markers else {}
        arguments = video_arguments(clip, frames, indices) | self.rate_arguments(clip, len(indices), spec)
        return self.item(Modality.VIDEO, spec, **arguments, **(settings or self._capped(len(frames), spec.options)))

    def process_window(self, window: torch.Tensor, spec: ProcessingSpec) -> ProcessedItem:
        return self.item(Modality.AUDIO, spec, audio=[window.numpy()], sampling_rate=self.sample_rate)

    def rate_arguments(self, clip: Clip, frames: int, spec: ProcessingSpec) -> dict[str, Any]:
        """For a processor that does not read from a video's metadata how it was sampled."""
        return {}

    def call(self, text: str, **media: Any) -> tuple[str, dict[str, torch.Tensor]]:
        """What the model's processor makes of this text, and all its tensors."""
        processor = copy.copy(self.reference)
        processor.tokenizer = recorder = _RecordingTokenizer(self._tokenizer, self._lock)
        out = processor(text=[text], return_tensors="pt", **media)
        tensors = {name: value for name, value in out.items() if isinstance(value, torch.Tensor)}
        return "".join(recorder.texts), tensors

    def item(self, modality: Modality, spec: ProcessingSpec, **media: Any) -> ProcessedItem:
        text, tensors = self.call(framed(self.markers[modality]), **media)
        return self.item_of(unframed(text), tensors, spec)

    def item_of(self, text: str, tensors: dict[str, torch.Tensor], spec: ProcessingSpec) -> ProcessedItem:
        token_ids = tensors["input_ids"][0].numpy()
        places = np.flatnonzero(np.isin(token_ids, self._placeholder_ids))
        found = list(re.finditer("|".join(map(re.escape, self.placeholders)) or "(?!)", text))
        if not found or len(found) != len(places):
            raise ValueError("the model's processor makes no rows of it")
        spec.require(len(places))
        stretch = slice(int(places[0]), int(places[-1]) + 1)
        runs = np.split(places - places[0], np.flatnonzero(np.diff(places) > 1) + 1)
        interleaving = Interleaving(token_ids[stretch].tolist(), [range(run[0], run[-1] + 1) for run in runs])
        piece = ProcessedPiece(named_features(tensors), len(places), self._positions(tensors, stretch), interleaving)
        return ProcessedItem(text[: found[0].end()] + text[found[-1].end() :], [piece])

    def _positions(self, tensors: dict[str, torch.Tensor], stretch: slice) -> NDArray[np.int64] | None:
        if self._rope_index is None:
            return None
        positions = self._rope_index(**_rope_arguments(self._rope_index, tensors))[0][:, 0, stretch] - stretch.start
        if len(positions) != 3:
            raise UnsupportedModelError(f"its positions have {len(positions)} axes")
        if (abs(positions - positions.round()) > _ROUNDING).any():
            raise ValueError("the model gives it fractional positions, which no engine takes. Try another fps")
        return np.asarray(positions.round(), np.int64)

    def _capped(self, frames: int, options: _Options) -> dict[str, Any]:
        """The client's `max_pixels` lifts the cap, as far as the processor's own size."""
        videos = self.reference.video_processor
        if cap := makers_pixel_cap(videos, frames):
            most = max(cap, options.max_pixels or 0, (options.size or {}).get("longest_edge", 0))
            if most < videos.size["longest_edge"]:
                return {"size": {"shortest_edge": min(most, videos.size["shortest_edge"]), "longest_edge": most}}
        return {}

    def _settings(self, part: str, options: _Options) -> dict[str, Any]:
        given = {name: value for name, value in msgspec.structs.asdict(options).items() if value is not None}
        settings = {name: value for name, value in given.items() if name not in ("fps", "num_frames")}
        if unknown := settings.keys() - getattr(self.reference, part).valid_kwargs.__annotations__.keys():
            raise ValueError(f"the model's processor has no {min(unknown)}")
        if options.size is not None:  # an edge to some processors and an area to others, so it has no other bound
            usual = dict(getattr(self.reference, part).size or {})
            if any(value > (usual.get(name) or 0) for name, value in options.size.items()):
                raise ValueError(f"size may only lower that of the model's processor, which is {usual}")
            settings["size"] = usual | options.size
        return settings


def video_arguments(clip: Clip, frames: list[torch.Tensor], indices: list[int]) -> dict[str, Any]:
    """For a processor."""
    return {
        "videos": [[torch.stack(frames)]],
        "video_metadata": [clip.metadata(indices)],
        "do_sample_frames": False,
        "input_data_format": "channels_first",
    }


def _rope_arguments(rope_index: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Qwen's omni models have names of their own for two."""
    named: dict[str, Any] = {**tensors, "second_per_grids": tensors.get("video_second_per_grid")}
    if "feature_attention_mask" in tensors:
        named["audio_seqlens"] = tensors["feature_attention_mask"].sum(-1)
    return {name: named[name] for name in inspect.signature(rope_index).parameters if name in named}
