"""Merges a PEFT adapter into its base, and saves the weights. `common.config.peft_adapter` runs this file."""

import sys
from typing import Any

import torch
from peft import PeftConfig, get_peft_model

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.pretrained import model_class


def merge(base: str, adapter: str, target: str, dtype: str, trusts_code: bool) -> None:
    settings = Settings.model_construct(model=base, trust_remote_code=trusts_code)
    checkpoint = fetch_checkpoint(settings, weights=False)
    model = model_class(checkpoint).from_pretrained(base, config=checkpoint.config, dtype=dtype, use_safetensors=True)
    head = model.get_output_embeddings()
    if is_tied := head.weight is model.get_input_embeddings().weight:  # an adapter may change only one of the two
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    config = PeftConfig.from_pretrained(adapter)
    config.task_type = None
    adapted: Any = get_peft_model(model, config)
    loaded = adapted.load_adapter(adapter, "default")
    if unfit := [*loaded.missing_keys, *loaded.unexpected_keys]:  # peft would only warn, and serve the base
        sys.exit(f"{len(unfit)} of its weights do not fit the base, such as {unfit[0]}")
    model = adapted.merge_and_unload(safe_merge=True)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        head.weight = embeddings.weight if is_tied else head.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    model.save_pretrained(target)


if __name__ == "__main__":
    merge(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4], sys.argv[5] == "1")
