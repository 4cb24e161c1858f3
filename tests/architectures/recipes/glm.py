"""GLM's models."""

from architectures.chats import by_role
from architectures.recipe import Recipe, area

_KINDS = ("image", "video")
_GLM = Recipe(
    by_role("<|ROLE|>\n{}", "<|endoftext|>", start="[gMASK]<sop>"),
    markers={kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in _KINDS},
    tokens={
        **{kind: f"<|{kind}|>" for kind in _KINDS},
        **{f"{kind}_start": f"<|begin_of_{kind}|>" for kind in _KINDS},
        **{f"{kind}_end": f"<|end_of_{kind}|>" for kind in _KINDS},
    },
    vision={"image_size": 84},
)
_GLM4 = _GLM.but(
    text={"rope": {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}},
    images=area(28, 400),
    videos=area(28, 400),
)

RECIPES = {
    "glm4v": _GLM4,
    "glm4v_moe": _GLM4.but(processor_of="glm4v"),
    "glm46v": _GLM4,
    "glmga": _GLM4.but(classes={"processor": "Glm46VProcessor"}),
    "glm_ocr": _GLM4.but(processor_of="glm46v", text={"rope": {"mrope_section": [4, 6, 6]}}),
    "glm5_next": _GLM.but(
        chat=by_role("<|ROLE|>{}", "<|endoftext|>", start="[gMASK]<sop>", prompt="<|assistant|><think>"),
        text={"num_key_value_heads": 4},
        images={"max_image_tokens": 200},
        videos={"max_image_tokens": 200},
    ),
}
