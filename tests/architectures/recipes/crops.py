"""Models that see an overview of an image and then crops of it."""

from architectures.chats import CHATML, DEEPSEEK
from architectures.configs import TOWER_WIDTH
from architectures.recipe import Recipe, square
from architectures.recipes.qwen import HYBRID, INTERLEAVED_MROPE, LOUD_FULL_ATTENTION

_SLICES = {"scale_resolution": 224, "max_slice_nums": 4}
_MINICPM = Recipe(
    markers={"image": "<|image_pad|>\n", "video": "<|video_pad|>\n"},
    named={
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        **{f"{name}_start": f"<{name}>" for name in ("image", "slice", "image_id")},
        **{f"{name}_end": f"</{name}>" for name in ("image", "slice", "image_id")},
    },
    config={"insert_layer_id": 0, "patch_size": 14},
    text={**HYBRID, "head_dim": 64, "rope": INTERLEAVED_MROPE | {"partial_rotary_factor": 0.5}},
    vision={"insert_layer_id": 0, "patch_size": 14},
    gains=LOUD_FULL_ATTENTION,
    images=_SLICES,
    videos=_SLICES,
)
_MOLMO_TOWER = {"image_size": [140, 140], "num_position_embeddings": 100}
_MOLMO = Recipe(
    CHATML.but(media_first=True, start="<|im_end|>"),
    markers={"image": "<|image|>", "video": "<|video|>"},
    named={
        "image": "<|image|>",
        "video": "<|video|>",
        "image_patch": "<im_patch>",
        "image_col": "<im_col>",
        "image_start": "<im_start>",
        "image_end": "<im_end>",
        "image_low_res": "<im_low>",
        "low_res_image_start": "<low_res_im_start>",
        "frame_start": "<frame_start>",
        "frame_end": "<frame_end>",
    },
    config={"adapter_config": {"vision_feature_layer": [1, 0]}},
    vision=_MOLMO_TOWER,
    images=square(140) | {"max_crops": 4, "overlap_margins": [2, 2]},
    videos=square(140),
)
_POINTERS = ("point_patch", "point_subpatch", "point_location", "segmentation_mask", "center_patch")
_OCR = Recipe(
    DEEPSEEK,
    markers={"image": "<image>\n"},
    tokens={"image": "<image>"},
    text={"num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse"]},
)

RECIPES = {
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM.but(ids={"newline_id": "Ċ"}),
    "minicpm_ocr": _MINICPM,
    "molmo2": _MOLMO,
    "molmo3": _MOLMO.but(
        named={name: f"<{name}>" for name in _POINTERS},
        tokens={"point_loc": "<point_location>", "seg_mask": "<segmentation_mask>"},
        config={"point_query_dims": [32, 32, 32], "subpatch_hidden_size": 32, "patch_position_embedding_size": 32},
    ),
    "deepseek_ocr2": _OCR.but(  # its queries fit only the published sizes of image
        vision={"sam_config": {"downsample_channels": [32, TOWER_WIDTH]}},
    ),
    "unlimited_ocr": _OCR.but(
        text={"sliding_window": 8},
        vision={"sam_config": {"image_size": 512, "downsample_channels": [32, TOWER_WIDTH]}},
        images=square(512) | {"tile_size": 320, "maximum_pad_value": 320, "max_patches": 6},
    ),
}
