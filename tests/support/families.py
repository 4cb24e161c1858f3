"""A tiny random-weight checkpoint of each family, in the published layout and with its real processor class."""

import json
import string

import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from support import tiny

_TEXT = {**tiny.TEXT, "hidden_size": 128, "eos_token_id": 2}  # Qwen2.5-VL derives the head size
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: {% for p in m.content if p.type == 'image' %}<image>\n{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endfor %}ASSISTANT:"
)


def save_qwen2_5_vl(folder):
    tokenizer, size = byte_tokenizer(QWEN_TOKENS), {"shortest_edge": 4 * 28**2, "longest_edge": 200 * 28**2}
    images, videos = hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor(size=size)
    hf.Qwen2_5_VLProcessor(images, tokenizer, videos, _QWEN_TEMPLATE).save_pretrained(folder)
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 50, "num_heads": 2, "out_hidden_size": 128}
    published = {  # flat, with the older name of the rotary settings
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        **{name: value for name, value in _TEXT.items() if name != "head_dim"},
        **qwen_ids(tokenizer),
        "vocab_size": len(tokenizer),
        "bos_token_id": 1,
        "rope_theta": 100.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "vision_config": {**vision, "window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2},
    }
    config = hf.Qwen2_5_VLConfig.from_dict(json.loads(json.dumps(published)))
    tiny.randomized(hf.Qwen2_5_VLForConditionalGeneration(config)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(published))


def save_qwen3_vl(folder, model_class=hf.Qwen3VLForConditionalGeneration, **text):
    tokenizer, size = byte_tokenizer(QWEN_TOKENS), {"shortest_edge": 4 * 32**2, "longest_edge": 400 * 32**2}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(size=size), _QWEN_TEMPLATE).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 50, "num_heads": 2, "out_hidden_size": 128}
    config = model_class.config_class(
        text_config={**_TEXT, "num_hidden_layers": 3, "vocab_size": len(tokenizer), "rope_parameters": rope, **text},
        vision_config={**vision, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
        **qwen_ids(tokenizer),
    )
    tiny.randomized(model_class(config)).save_pretrained(folder)


def save_qwen3_vl_moe(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
    save_qwen3_vl(folder, hf.Qwen3VLMoeForConditionalGeneration, **experts)
    saved = load_file(path := folder / "model.safetensors")  # the published experts are [input, output]
    save_file({name: (w.mT if ".experts." in name else w).contiguous() for name, w in saved.items()}, path)


def save_llava(folder):
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", *string.ascii_letters, *string.punctuation]
    tokenizer = hf.LlamaTokenizer({piece: id_ for id_, piece in enumerate(pieces)}, [], add_bos_token=True)
    tokenizer.add_tokens(["<image>", "<pad>"], special_tokens=True)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 84}, crop_size=84)
    hf.LlavaProcessor(images, tokenizer, 14, "default", _LLAVA_TEMPLATE, num_additional_image_tokens=1).save_pretrained(
        folder
    )
    vision = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config={"model_type": "llama", **_TEXT, "vocab_size": len(tokenizer)},
        vision_config={"model_type": "clip_vision_model", "image_size": 84, "patch_size": 14, **vision},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    tiny.randomized(hf.LlavaForConditionalGeneration(config)).save_pretrained(folder)


def save_qwen2_audio(folder):
    tokenizer = byte_tokenizer(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), tokenizer).save_pretrained(folder)
    config = hf.Qwen2AudioConfig(
        text_config={"model_type": "qwen2", **_TEXT, "vocab_size": len(tokenizer)},
        audio_config={"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 50},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    tiny.randomized(hf.Qwen2AudioForConditionalGeneration(config)).save_pretrained(folder)


def byte_tokenizer(special_tokens, size=1000):
    """It needs no download. Each byte is a token, and words that no text is cut into fill the vocabulary."""
    controls, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], sorted(ByteLevel.alphabet())
    pieces = [*controls, *alphabet, *(f"w{number}" for number in range(size - len(controls) - len(alphabet)))]
    tokenizer = hf.GPT2Tokenizer(
        {piece: id_ for id_, piece in enumerate(pieces)}, [], eos_token=controls[2], pad_token=controls[0]
    )
    tokenizer.add_tokens(controls + special_tokens, special_tokens=True)
    return tokenizer


def qwen_ids(tokenizer):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
