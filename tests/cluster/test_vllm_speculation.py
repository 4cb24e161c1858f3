"""Speculative decoding on vLLM changes no answer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.colocated import Colocated
from support.completions import AWAIT_SUCCESSOR, complete, complete_through_a_kill, post, save_with_tokenizer, words
from support.media import picture, user

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]

EXACT = "--dtype", "float32", "--device", "cpu", "--threads", 1
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
TOKENS = 300
# With so few tokens to choose from, an answer repeats itself, so that drafts are often right and often wrong.
FEW = {"allowed_token_ids": [300, 301, 302]}
SAMPLED = [
    {"temperature": 1, "seed": 1, **FEW},
    {"temperature": 0.7, "seed": 2, "top_k": 2, "repetition_penalty": 1.3, **FEW},
    {"frequency_penalty": 0.2, "presence_penalty": 0.5, **FEW},
    {"logit_bias": {"300": 100, "301": 99}},
    {"structured_outputs": {"regex": "(ab|cd ){400}"}, "temperature": 1, "seed": 3, "ignore_eos": False},
]


def node(role, speculation=None, blocks=400):
    speculating = ["--engine-args", f"--speculative-config '{json.dumps(speculation)}'"] if speculation else []
    return role, *EXACT, "--kv-cache-size", blocks * tiny.KV_BLOCK_BYTES, *speculating


@pytest.fixture(scope="module")
def plain(tiny_vlm):
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        cluster.start_roles([("encode", *EXACT), node("worker")])
        yield cluster


@pytest.fixture(scope="module")
def repeating(plain):
    """Prompts that hold the model's own answer to their end, and the colocated answers to them."""
    starts = [words(seed, 20) for seed in range(3)]
    prompts = [start + complete(plain, start, 400 + 32 * n + 13)[0] for n, start in enumerate(starts)]
    return prompts, Colocated(plain.model, prompts, TOKENS)


@pytest.fixture(scope="module", params=["split", "workers"])
def speculating(request, tiny_vlm):
    roles = ("prefill", "decode") if request.param == "split" else ("worker",)
    with Cluster(tiny_vlm, engine="vllm") as cluster:
        nodes = [("encode", *EXACT), *(node(role, NGRAM) for role in roles)]
        cluster.start_roles(nodes, *ALWAYS_HAND_OFF, *AWAIT_SUCCESSOR)
        cluster.role = roles[-1]
        yield cluster


def accepted(cluster):
    cluster.settle()
    return cluster.count(cluster.role, "drafts_accepted")


def test_greedy_tokens_equal_colocated_vllm_and_drafts_are_accepted(speculating, repeating, reference):
    (prompts, colocated), before = repeating, accepted(speculating)
    with ThreadPoolExecutor() as pool:
        for index, (tokens, _) in enumerate(pool.map(lambda each: complete(speculating, each, TOKENS), prompts)):
            colocated.check(index, tokens)
    assert before < accepted(speculating) < speculating.count(speculating.role, "drafts")
    assert speculating.metric("accepted_draft_tokens_total") == accepted(speculating)
    messages = user(picture(1), "Say it again, and again, and again.")
    reference.check(speculating.chat(messages, 64), messages, 64)


@pytest.mark.parametrize("fields", SAMPLED, ids=lambda fields: "-".join(fields))
def test_our_sampler_chooses_what_it_would_without_drafts(speculating, plain, fields):
    # The second time, all but the last of the 33 tokens are cached.
    prompt, before = words(7, 33), accepted(speculating)
    expected = post(plain, prompt, 60, logprobs=2, **fields).json()["choices"][0]
    for _ in range(2):
        choice = post(speculating, prompt, 60, logprobs=2, **fields).json()["choices"][0]
        assert choice["token_ids"] == expected["token_ids"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    if "structured_outputs" in fields:
        assert re.fullmatch("(ab|cd )+(a|cd?)?", choice["text"])
    else:
        assert accepted(speculating) > before


def test_requests_of_every_kind_share_a_batch(speculating, plain):
    def answers(cluster):
        with ThreadPoolExecutor(len(SAMPLED) + 2) as pool:
            drawn = pool.submit(complete, cluster, words(8, 40), 100, temperature=1, top_k=3)
            found = list(pool.map(lambda fields: complete(cluster, words(8, 33), 100, **fields)[0], [{}, *SAMPLED]))
            return found, len(drawn.result()[0])

    assert answers(speculating) == answers(plain)


def test_an_answer_ends_in_the_middle_of_a_step(speculating):
    """Every draft is right here, so a step gives five tokens."""
    prompt, only = [300] * 20, {"logit_bias": {"300": 100}}
    for max_tokens in range(1, 13):
        assert complete(speculating, prompt, max_tokens, **only)[0] == [300] * max_tokens
    speculating.settle()
    steps = speculating.count(speculating.role, "steps")
    assert complete(speculating, prompt, 100, **only)[0] == [300] * 100
    speculating.settle()
    assert speculating.count(speculating.role, "steps") - steps < 40
    for least in range(6, 12):  # the stop token is chosen as soon as it may be
        fields = {"logit_bias": {"300": 50, "301": 100}, "stop_token_ids": [301], "min_tokens": least}
        assert complete(speculating, prompt, 50, **fields)[0] == [300] * least + [301]


def test_a_seeded_answer_survives_its_node(speculating, plain):
    expected, _ = complete(plain, words(9, 40), 1000, **SAMPLED[0])
    assert (
        complete_through_a_kill(speculating, node(speculating.role, NGRAM), words(9, 40), 1000, **SAMPLED[0])
        == expected
    )


def test_a_draft_model_in_a_full_pool_preempts_no_interactive_stream(tiny_vlm, tmp_path):
    model = save_with_tokenizer(tmp_path, tiny_vlm, "llama")
    prompts = [words(seed, 30 + seed) for seed in range(4)]
    colocated = Colocated(model, prompts, TOKENS)
    itself = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
    with Cluster(model, engine="vllm") as cluster:
        cluster.start_roles([node(role, itself, blocks=100) for role in ("prefill", "decode")], *ALWAYS_HAND_OFF)
        cluster.role = "decode"
        with ThreadPoolExecutor() as pool:
            answers = pool.map(lambda each: complete(cluster, each, TOKENS, priority="interactive"), prompts)
            for index, (tokens, _) in enumerate(answers):
                colocated.check(index, tokens)
        assert accepted(cluster) > 2 * TOKENS and not cluster.count("decode", "preemptions")
