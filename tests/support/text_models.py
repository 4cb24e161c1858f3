"""Language models that we have no decoder for, each with a trait, and their logits in chunks and batches."""

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from common.engine.torch.span import Span
from support.engines import BLOCKS, GREEDY, TOKENS

WINDOW = {"sliding_window": 9}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 96}
MAMBA = {"mamba_d_state": 8, "mamba_d_conv": 4}
MODELS = {
    "mistral": WINDOW,
    "gemma2": {**WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {**WINDOW, **EXPERTS, "num_local_experts": 4},
    "gpt2": {"n_inner": 90},
    "phi3": {"head_dim": 18},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24},
    "deepseek_v3": {
        **EXPERTS,
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"moe_intermediate_size": 24, "kv_lora_rank": 16, "q_lora_rank": 24, "num_key_value_heads": 4},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 12},
    },
    "llama4_text": {
        **{"attention_chunk_size": 16, "no_rope_layers": [1, 0], "floor_scale": 8},
        **{"num_local_experts": 2, "intermediate_size_mlp": 90},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **EXPERTS,
        **{"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24},
        **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    },
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_chunk_size": 16},
    "mamba2": {"num_heads": 9, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
}
ENDS = [1, 20, 21, 22, 32, 69, 70]


def logits_beside_a_stream(runner):
    size = runner.state_blocks
    own, other = list(range(20, 20 + size)), list(range(20 + size, 20 + 2 * size))
    stream, rows = Span(TOKENS[::-1], 0, 1, [3], GREEDY, state_from=other, state_to=[other]), []
    for step, (start, end) in enumerate(zip([0, *ENDS], ENDS, strict=False)):
        spans = [
            replace(stream, start=step, end=step + 1),
            Span(TOKENS, start, end, BLOCKS, GREEDY, state_from=own, state_to=[own]),
        ]
        rows.append(runner.logits(spans)[-1].clone())  # which, like a failed step, must leave no trace in the state
        runner.step(spans)
    return torch.stack(rows)


@torch.no_grad()
def reference_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0, [end - 1 for end in ENDS]]
