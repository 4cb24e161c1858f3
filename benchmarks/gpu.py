"""Gives the same requests to a cluster and to `transformers`' generate, on the same GPU, and compares their times.

The model is a Qwen3-VL of two billion parameters with random weights. A case's requests are sent at once, and
`transformers` takes them as one batch. Both times include reading the pictures. Unknown flags go to `triptych up`.
"""

import argparse
import base64
import io
import itertools
import statistics
import tempfile
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen3VLConfig

from common.device.cuda import has_bfloat16
from support import families
from support.cluster import Cluster
from support.media import image_part, user
from triptych.bench.inputs import Inputs

_TEXT = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "max_position_embeddings": 8192}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
_VOCABULARY = 150_000
_ROUNDS = 2  # after one that warms up


@dataclass(frozen=True)
class Case:
    name: str
    requests: int
    words: int
    photos: int
    output_tokens: int


CASES = [
    Case("One chat", 1, 40, 0, 64),
    Case("64 chats", 64, 40, 0, 64),
    Case("A long prompt's first token", 1, 600, 0, 1),
    Case("A photo's first token", 1, 5, 1, 1),
    Case("16 chats with 4 photos each", 16, 5, 4, 32),
]
TINY_CASES = [Case("Two chats", 2, 10, 0, 8), Case("Two chats with a photo each", 2, 5, 1, 4)]


def save_model(folder, is_tiny):
    """The tests' checkpoint, with the shape of a model of two billion parameters."""
    families.save_qwen3_vl(folder)
    if is_tiny:
        return
    (folder / "model.safetensors").unlink()
    config = Qwen3VLConfig.from_pretrained(folder)
    tokenizer = families.byte_tokenizer(families.QWEN_TOKENS, _VOCABULARY)
    config.text_config.update({**_TEXT, **_HEADS, "vocab_size": len(tokenizer)})
    config.text_config.rope_parameters["mrope_section"] = [24, 20, 20]
    config.vision_config.update({**_VISION, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 2304})
    config.update(families.qwen_ids(tokenizer))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(label, cases, answer):
    """Each case's median time and prompt tokens. Every round has new inputs, which are the same on both sides."""
    inputs, results = Inputs(seed=1), {}
    for case in cases:
        times_s = []
        for _ in range(_ROUNDS + 1):
            batch = [
                ([inputs.photo() for _ in range(case.photos)], inputs.chat(case.words)) for _ in range(case.requests)
            ]
            started_s = time.perf_counter()
            prompt_tokens, output_tokens = answer(batch, case.output_tokens)
            times_s.append(time.perf_counter() - started_s)
            assert output_tokens == case.requests * case.output_tokens
        results[case] = statistics.median(times_s[1:]), prompt_tokens
        print(f"{label}: {case.name}: {results[case][0]:.3f} s, after {times_s[0]:.3f} s at first", flush=True)
    return results


def measure_cluster(folder, cases, flags):
    def answer(batch, max_tokens):
        chats = [user(*map(image_part, urls), text) for urls, text in batch]
        usages = [each["usage"] for each in cluster.chat_at_once(chats, max_tokens, ignore_eos=True)]
        return sum(each["prompt_tokens"] for each in usages), sum(each["completion_tokens"] for each in usages)

    with Cluster(folder) as cluster:
        cluster.up("--load-format", "dummy", *flags)
        results = measure("Triptych", cases, answer)
        for node in cluster.nodes():
            print({name: node[name] for name in ("role", "device", "kernels", "transports", "fallbacks")})
        return results


def measure_transformers(folder, cases, device):
    def answer(batch, max_tokens):
        chats = [user(*[{"type": "image"}] * len(urls), text) for urls, text in batch]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        files = (base64.b64decode(url.partition(",")[2]) for url in itertools.chain(*(urls for urls, _ in batch)))
        images = [Image.open(io.BytesIO(data)) for data in files] or None
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt").to(device)
        out = model.generate(**inputs, do_sample=False, min_new_tokens=max_tokens, max_new_tokens=max_tokens).cpu()
        return int(inputs["attention_mask"].sum()), out[:, inputs["input_ids"].shape[1] :].numel()

    processor, config = AutoProcessor.from_pretrained(folder), Qwen3VLConfig.from_pretrained(folder)
    is_old_gpu = device.type == "cuda" and not has_bfloat16(device.index)
    with device:
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float16 if is_old_gpu else torch.bfloat16)
    model.eval()
    return measure("transformers", cases, answer)


def or_nothing(measuring):
    try:
        return measuring()
    except Exception:  # the other side's figures are still worth having
        traceback.print_exc()
        return {}


def print_table(cases, ours, theirs):
    print("\n| Case | Prompt tokens | Output tokens | Triptych | `transformers` | Times as fast |\n" + "|---" * 6 + "|")
    for case in cases:
        (our_s, tokens), (their_s, their_tokens) = ours[case], theirs[case]
        assert tokens == their_tokens, f"{case.name}: the prompts have {tokens} and {their_tokens} tokens"
        figures = f"{our_s:.3f} s | {their_s:.3f} s | {their_s / our_s:.1f}"
        print(f"| {case.name} | {tokens} | {case.requests * case.output_tokens} | {figures} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which also runs without a GPU")
    options, flags = parser.parse_known_args()
    if not options.tiny and not torch.cuda.device_count():
        parser.error("torch sees no GPU; --tiny tries this script without one")
    cases = TINY_CASES if options.tiny else CASES
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), options.tiny)
        ours = or_nothing(partial(measure_cluster, folder, cases, flags))
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        theirs = or_nothing(partial(measure_transformers, folder, cases, device))
    if not (ours and theirs):
        raise SystemExit(1)
    print_table(cases, ours, theirs)
