"""A prompt that a decode node computes itself gets the answer that the way through prefill gives."""

import pytest

from support.cluster import Cluster
from support.hanging_up import UNDER_WAY, tokens_after_hanging_up
from support.media import user

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
OPTIONS = [
    {"temperature": 0.9, "seed": 5, "top_p": 0.8, "n": 2},
    {"presence_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {"70": 3}},
    {"presence_penalty": -1.5, "frequency_penalty": 0.4, "repetition_penalty": 0.8},
    {
        "temperature": 1,
        "seed": 6,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
    {"logprobs": True, "top_logprobs": 2},
]


@pytest.fixture(scope="module")
def local(shared_cluster):
    """A router with the default settings, over the same nodes."""
    with Cluster(shared_cluster.model) as other:
        other.start_router([node["address"] for node in shared_cluster.nodes()])
        yield other


def test_every_kind_of_sampling_gives_the_same_choices(cluster, local):
    def logprobs(choice):
        return [token["logprob"] for token in (choice["logprobs"] or {"content": []})["content"]]

    before = cluster.count("decode", "local_prefills"), cluster.count("prefill", "steps")
    answers = [local.chat(user(f"Local {number}?"), 20, **options) for number, options in enumerate(OPTIONS)]
    cluster.settle()
    assert (cluster.count("decode", "local_prefills"), cluster.count("prefill", "steps")) == (before[0] + 6, before[1])
    for number, (options, answer) in enumerate(zip(OPTIONS, answers, strict=True)):
        expected = cluster.chat(user(f"Local {number}?"), 20, **options)
        for ours, theirs in zip(answer["choices"], expected["choices"], strict=True):
            assert ours["token_ids"] == theirs["token_ids"]
            assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-3)


def test_its_timeline_has_only_the_decode_node_and_a_cancel_frees_it(cluster, local):
    spans = {(span["role"], span["name"]) for span in local.chat(user("When?"), return_timeline=True)["timeline"]}
    assert {name for role, name in spans if role != "router"} == {"queue", "prefill", "decode"}
    assert {role for role, _ in spans} == {"router", "decode"}
    local.settle()
    before = local.count("decode", "local_prefills")
    assert tokens_after_hanging_up(local, user("Go on."), stream=True) < UNDER_WAY
    assert local.count("decode", "local_prefills") == before + 1
