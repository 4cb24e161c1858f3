"""Serves a Qwen3-VL with random weights on the GPUs, and runs `triptych bench` and the hand-off benchmark.

It needs no network. Flags that it does not know go to `triptych up`.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import handoff
import torch
from transformers import Qwen3VLConfig

from support import families
from support.cluster import Cluster, triptych

_TEXT = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "max_position_embeddings": 8192}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
_VOCABULARY = 150_000


def save_model(folder, is_tiny):
    """The tests' checkpoint, with the shape of a model of two billion parameters."""
    families.save_qwen3_vl(folder)
    if is_tiny:
        return
    config, tokenizer = (
        Qwen3VLConfig.from_pretrained(folder),
        families.byte_tokenizer(families.QWEN_TOKENS, _VOCABULARY),
    )
    config.text_config.update({**_TEXT, **_HEADS, "vocab_size": len(tokenizer)})
    config.text_config.rope_parameters["mrope_section"] = [24, 20, 20]
    config.vision_config.update({**_VISION, "deepstack_visual_indexes": [5, 11, 17]})
    config.update(families.qwen_ids(tokenizer))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which also runs without a GPU")
    options, flags = parser.parse_known_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --tiny tries this script without one")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), options.tiny)
        with Cluster(folder) as cluster:
            cluster.up("--load-format", "dummy", *flags)
            subprocess.run(triptych("bench", "--url", cluster.url, "--seed", 1, "--rate-duration-s", 5), check=True)
    handoff.measure(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), handoff.TRANSPORTS)
