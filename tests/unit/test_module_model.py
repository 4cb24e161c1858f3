"""Language models that run through their `transformers` module, in chunks and batches over our KV pool."""

import pytest
import torch

from common.errors import UnsupportedModelError
from support import tiny
from support.engines import load
from support.text_models import MAMBA, MODELS, logits_beside_a_stream, reference_logits

QUICK = "gemma2", "deepseek_v3", "lfm2"


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_logits_equal_the_reference(tmp_path, model_type):
    folder = tiny.save_text_model(tmp_path, model_type, **MODELS[model_type])
    expected = reference_logits(folder)
    for kernels in ("native", "torch"):
        runner = load(folder, kernels=kernels, kv_cache_size=1 << 23)
        torch.testing.assert_close(logits_beside_a_stream(runner), expected, atol=1e-3, rtol=1e-3)


def test_layers_that_would_drop_their_state_between_chunks_are_refused(tmp_path):
    folder = tiny.save_text_model(tmp_path, "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, **MAMBA)
    with pytest.raises(UnsupportedModelError, match="in chunks"):
        load(folder)
