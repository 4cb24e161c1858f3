"""Experts, windows and recurrent state on vLLM, in text models, against colocated vLLM."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from common.rpc.address import reserve_port
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.colocated import Colocated
from support.completions import AWAIT_SUCCESSOR, complete, complete_through_a_kill, save_with_tokenizer, words

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

WIDE = {"hidden_size": 128, "intermediate_size": 128}
UNTIED = {"tie_word_embeddings": False}  # or a random model repeats its last token
WINDOWED = {"num_hidden_layers": 4, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "qwen3_moe": {**WIDE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gemma3_text": {**WINDOWED, "query_pre_attn_scalar": 32, **UNTIED},
    "qwen3_5_text": {
        **WIDE,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    "lfm2": {**WIDE, "conv_dim": 128, "block_dim": 128, "layer_types": ["conv", "full_attention"], **UNTIED},
}
ROUTER = (*ALWAYS_HAND_OFF, *AWAIT_SUCCESSOR)
BFLOAT16_ONLY = ("qwen3_5_text",)
TOKENS, LONG = 40, 800
# Some end with a block or just after one, and all but the first of seed 0 find a part of themselves cached.
PROMPTS = [words(0, 1100), words(0, 1024), words(0, 512), words(0, 513), words(0, 1300), words(1, 5), words(2, 97)]


def save(folder, tiny_vlm, name):
    save_with_tokenizer(folder, tiny_vlm, name, **MODELS[name])
    weights = load_file(folder / "model.safetensors")
    for key in (key for key in weights if key.endswith("A_log")):
        weights[key].fill_(-6)  # so that the state still holds the prompt's beginning at its end
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def flags(dtype):
    return "--dtype", dtype, "--device", "cpu", "--threads", 1, "--kv-cache-size", "32MiB"


def check_answers(cluster, colocated, successor):
    for index, prompt in enumerate(PROMPTS):
        agreed = []
        while len(agreed) < TOKENS:  # after a near tie, go on from colocated vLLM's choice
            tokens = agreed + complete(cluster, prompt + agreed, TOKENS - len(agreed))[0]
            agreed = colocated.tokens(index)[: colocated.check(index, tokens) + 1]
    assert complete(cluster, PROMPTS[0], 2)[1] >= 512
    with ThreadPoolExecutor() as pool:
        for index, (tokens, _) in enumerate(pool.map(lambda prompt: complete(cluster, prompt, TOKENS), PROMPTS)):
            colocated.check(index, tokens)
    assert not cluster.metric("failovers_total")
    colocated.check(0, complete_through_a_kill(cluster, successor, PROMPTS[0], LONG))
    cluster.settle()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", "qwen3_5_text"])
def test_split_nodes_and_workers_equal_colocated_vllm(name, tiny_vlm, tmp_path):
    model, dtype = save(tmp_path, tiny_vlm, name), "bfloat16" if name in BFLOAT16_ONLY else "float32"
    colocated = Colocated(model, PROMPTS, TOKENS, dtype, first_tokens=LONG)
    assert len({tuple(colocated.tokens(index)[:8]) for index in range(len(PROMPTS))}) == len(PROMPTS)
    with Cluster(model, engine="vllm") as cluster:
        cluster.start_roles([(role, *flags(dtype)) for role in ("prefill", "decode")], *ROUTER)
        check_answers(cluster, colocated, ("decode", *flags(dtype)))
        assert cluster.count("prefill", "handoffs") > 2 * len(PROMPTS)
    with Cluster(model, engine="vllm") as cluster:
        cluster.start_roles([("worker", *flags(dtype))], *ROUTER)
        check_answers(cluster, colocated, ("worker", *flags(dtype)))


def test_a_state_that_cannot_be_handed_over_stays_on_its_worker(tiny_vlm, tmp_path):
    model = save(tmp_path, tiny_vlm, "lfm2")
    without_kernel = {"custom_ops": ["all", "-rotary_embedding"]}  # which is wrong for this model
    colocated = Colocated(model, PROMPTS, TOKENS, first_tokens=LONG, compilation_config=without_kernel)
    with Cluster(model, engine="vllm") as cluster:
        for role in ("prefill", "decode"):
            cluster.start(role, "--port", reserve_port(), *flags("float32"))
        assert [process.wait(200) for process in cluster.processes] == [1, 1]
        assert cluster.log().count("triptych up --workers") == 2 and "Traceback" not in cluster.log()
    with Cluster(model, engine="vllm") as cluster:
        workers = [("worker", *flags("float32"), "--duty", duty) for duty in ("prefill", "decode")]
        cluster.start_roles(workers, *ROUTER)
        check_answers(cluster, colocated, workers[0])
