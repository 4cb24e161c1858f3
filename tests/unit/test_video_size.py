"""Qwen's frames are as large as `transformers` makes them when it is told to follow the makers' preprocessing."""

import msgspec
import pytest
import torch
import transformers as hf

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.family import Clip, ProcessingSpec, family_of
from common.models.general_processor import GeneralProcessor
from support import families

FRAMES, SIZE = 4, (1080, 1920)
# How to save each, its published `size`, and the arguments that give the makers' frames
MODELS = {
    "qwen2_5_vl": (families.save_qwen2_5_vl, (3136, 12_845_056), {"size": hf.Qwen2VLVideoProcessor.size}),
    "qwen3_vl": (families.save_qwen3_vl, (4096, 25_165_824), {"cap_pixels_per_frame": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_frames_are_capped_unless_the_client_asks_for_more(tmp_path, name):
    save, (least, most), as_the_makers = MODELS[name]
    save(tmp_path)
    checkpoint = fetch_checkpoint(Settings(model=str(tmp_path)), weights=False)
    videos, frames = checkpoint.processor.video_processor, torch.zeros(FRAMES, 3, *SIZE, dtype=torch.uint8)
    videos.size = type(videos.size)(shortest_edge=least, longest_edge=most)

    def reference_rows(**arguments):
        return int(videos(videos=[frames], do_sample_frames=False, **arguments)["video_grid_thw"].prod()) // 4

    def rows(processor, **options):
        clip = Clip(FRAMES, 2.0, *SIZE, lambda indices: (frames[index] for index in indices))
        spec = ProcessingSpec(msgspec.convert(options, processor.options), False, 128_000, 96_000)
        return sum(piece.rows for piece in processor.process_video(clip, spec).pieces)

    capped, uncapped = reference_rows(**as_the_makers), reference_rows(cap_pixels_per_frame=False)
    assert capped <= 768 * FRAMES // 2 < uncapped
    for processor in (family_of(checkpoint).processor(checkpoint), GeneralProcessor(checkpoint)):
        assert (rows(processor), rows(processor, max_pixels=2**24)) == (capped, uncapped)
