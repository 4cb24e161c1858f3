"""Tiny random-weight checkpoints in the published layout, with the real tokenizers and processors."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, list_repo_files
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_DOCLING = "ibm-granite/granite-docling-258M"
WHISPER = "openai/whisper-tiny"

TILE, ROWS, CONTEXT = 96, 36, 2048
_WORDS = 4096
VOCABULARY = _WORDS + 128  # the control tokens follow the words
IMAGE, EOS = _WORDS + 38, VOCABULARY - 1
KV_BLOCK_BYTES = 2 * 2 * 2 * 16 * 32 * 4  # layers, keys and values, KV heads, tokens, head size, float32
TEXT = {
    "hidden_size": 72,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that vLLM takes
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 2,
}
_TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if messages[-1].role == 'tool' %}<informed>{% elif enable_thinking is false %}<think></think>{% endif %}"
)


def by_file(name, weights=True):
    """A published model's folder, fetched as `from_pretrained` does: some mirrors cannot list a commit's files."""
    endings = (".json", ".txt", "model.safetensors") if weights else (".json", ".txt")
    files = [file for file in list_repo_files(name) if "/" not in file and file.endswith(endings)]
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def small_files(name):
    return fetch_checkpoint(Settings(model=name), weights=False).folder


def save_vlm(folder):
    AutoProcessor.from_pretrained(small_files(SMOLVLM2)).save_pretrained(folder)
    _keep_common_words(Path(folder, "tokenizer.json"))
    processor = AutoProcessor.from_pretrained(folder)
    assert processor.tokenizer.convert_tokens_to_ids(["<image>", "<end_of_utterance>"]) == [IMAGE, EOS]
    processor.image_seq_len = ROWS
    processor.image_processor.max_image_size = {"longest_edge": TILE}
    processor.image_processor.size = {"longest_edge": 3 * TILE}
    processor.video_processor.max_image_size = {"longest_edge": TILE}
    processor.video_processor.size = {"longest_edge": 3 * TILE}
    processor.video_processor.video_sampling["max_frames"] = 12
    processor.save_pretrained(folder)
    vision = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "smolvlm",
        text_config={"model_type": "llama", "vocab_size": VOCABULARY, **TEXT},
        vision_config={"image_size": TILE, "patch_size": 8, **vision},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=2,
    )
    model = randomized(AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = EOS
    model.save_pretrained(folder)
    return folder


def _keep_common_words(path):
    """With all 49,152, a tiny model's time would go to loading its tokenizer and to sampling."""
    tokenizer = json.loads(path.read_text())
    model = tokenizer["model"]
    dropped = len(model["vocab"]) - _WORDS
    model["vocab"] = {word: id_ for word, id_ in model["vocab"].items() if id_ < _WORDS}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    for token in tokenizer["added_tokens"]:
        if token["id"] >= _WORDS:
            token["id"] -= dropped
    path.write_text(json.dumps(tokenizer))


def save_text_model(folder, model_type, **overrides):
    config = AutoConfig.for_model(model_type, **{"vocab_size": 1001, **TEXT, **overrides})
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


def save_reciter(folder, script, informed=()):
    """A text model whose weights make it answer anything with `script`, a token for each part. It knows tools.

    After a tool's result, it answers with `informed`. No part may come twice.
    """
    tokenizer = AutoTokenizer.from_pretrained(by_file(SMOLLM2, weights=False))
    tokenizer.add_tokens([*script, "<informed>", *informed])
    tokenizer.chat_template = _TOOL_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **TEXT)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    embeddings, axes = model.get_input_embeddings().weight, iter(torch.eye(config.hidden_size))
    for before, parts in ((slice(None), script), (tokenizer.convert_tokens_to_ids("<informed>"), informed)):
        for token in [*tokenizer.convert_tokens_to_ids(list(parts)), tokenizer.eos_token_id]:
            embeddings[before] = axis = next(axes)
            model.lm_head.weight[token] += 5 * axis
            before = token
    model.save_pretrained(folder)
    return folder


def randomized(model):
    """Large weights, biases and norms too, so that every input and position shows in the output."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data = 0.2 * noise + name.endswith("weight")
        else:
            parameter.data = noise * (1 if "embed_tokens" in name else 1.5 / parameter[0].numel() ** 0.5)
    return model
