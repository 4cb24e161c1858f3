"""Greedy float32 tokens equal `transformers`' on every engine, topology, transport and cache state."""

from dataclasses import dataclass

import pytest

from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.media import picture, user

KV_BLOCKS = 64


@dataclass(frozen=True)
class Layout:
    engine: str
    transport: str
    nodes_per_role: int = 1
    ranks: tuple[int, int] = (1, 1)
    """Of a prefill and of a decode node."""

    def __str__(self):
        return f"{self.engine}-{self.transport}-{self.nodes_per_role}-tp{self.ranks[0]}{self.ranks[1]}"


ON_TORCH = [Layout("torch", transport, count) for count in (1, 2) for transport in ("shm", "tcp", "nixl")]
ON_VLLM = [
    pytest.param(Layout("vllm", "shm", ranks=(2, 2)), marks=[pytest.mark.vllm, pytest.mark.exhaustive]),
    pytest.param(Layout("vllm", "tcp", 2), marks=[pytest.mark.vllm, pytest.mark.exhaustive]),
    pytest.param(Layout("vllm", "nixl", ranks=(2, 1)), marks=pytest.mark.vllm),
]


@pytest.fixture(scope="module", params=ON_TORCH + ON_VLLM, ids=str)
def cluster(request, tiny_vlm):
    layout = request.param
    common = ["--dtype", "float32", "--device", "cpu", "--transport", layout.transport, "--threads", 1]
    pool_bytes = KV_BLOCKS * tiny.KV_BLOCK_BYTES // layout.ranks[1]
    own = {
        "encode": ["--encode-batch", 3],
        "prefill": ["--chunk-tokens", 50, "--kv-cache-size", "64MiB", "--tensor-parallel-size", layout.ranks[0]],
        "decode": ["--kv-cache-size", pool_bytes, "--tensor-parallel-size", layout.ranks[1]],
    }
    if layout.engine == "vllm" and layout.ranks[1] == 1:
        own["decode"].append("--async-scheduling")  # as on a GPU
    kernels = ["native", "torch"][: layout.nodes_per_role]  # so that KV also goes from one layout to the other
    with Cluster(tiny_vlm, engine=layout.engine) as cluster:
        nodes = [(role, *common, *flags, "--kernels", kind) for role, flags in own.items() for kind in kernels]
        cluster.start_roles(nodes, "--transport", layout.transport, *ALWAYS_HAND_OFF * (layout.transport == "tcp"))
        cluster.layout = layout
        yield cluster


def conversations(seed):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A pattern."}]}
    return [
        user(f"{seed} is a number. Tell me a long story about it, with a beginning, a middle and an end."),
        user(picture(seed), "What is this?"),
        user(
            "Compare", picture(seed + 1, (90, 200)), "with", picture(seed + 2, (300, 40)), picture(seed + 1, (90, 200))
        ),
        [*user(picture(seed + 3, (300, 40))), reply, *user("And this?", picture(seed + 4, (300, 40)))],
    ]


def test_alone_with_cold_and_warm_caches(cluster, reference):
    block_tokens = 32 if cluster.engine == "vllm" else 16
    for messages in conversations(10):
        cold, warm = cluster.chat(messages, 20), cluster.chat(messages, 20)
        reference.check(cold, messages, 20)
        reference.check(warm, messages, 20)
        assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        cacheable = (len(warm["prompt_token_ids"]) - 1) // block_tokens * block_tokens
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == cacheable
    cluster.settle()
    transport = cluster.layout.transport
    for_kv = "nixl" if cluster.engine == "vllm" else transport
    for role, expected in (("encode", {transport}), ("prefill", {transport, for_kv}), ("decode", {for_kv})):
        assert {used for node in cluster.nodes(role) for used in node["transports"]} == expected
    assert cluster.count("encode", "features_inline" if transport == "shm" else "features_shm") == 0


def test_every_rank_takes_each_embedding_from_the_one_room(cluster, reference):
    before = cluster.count("encode", "handoffs")
    reference.check(cluster.chat(user(picture(15))), user(picture(15)), 16)
    cluster.settle()
    assert cluster.count("encode", "handoffs") - before == 7 * cluster.layout.ranks[0]


def test_the_same_text_with_another_image_gets_its_own_answer(cluster, reference):
    changed = picture(20)
    changed.paste("red", (170, 100, 200, 130))
    answers = []
    for image in (picture(20), picture(21), changed):
        answers.append(cluster.chat(user(image, "Hm?")))
        reference.check(answers[-1], user(image, "Hm?"), 16)
    assert len({tuple(answer["choices"][0]["token_ids"]) for answer in answers}) == 3
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_seen_image_is_not_encoded_again_and_uses_every_encoder(cluster, reference):
    def encoded():
        cluster.settle()
        return [node["counters"].get("pieces_encoded", 0) for node in cluster.nodes("encode")]

    before = encoded()
    cluster.chat(user(picture(30), "First."))
    after = encoded()
    assert all(new > old for new, old in zip(after, before, strict=True)) and sum(after) - sum(before) == 7
    reference.check(cluster.chat(user("Second.", picture(30))), user("Second.", picture(30)), 16)
    assert encoded() == after


def test_only_the_changed_tiles_of_a_screenshot_are_encoded(cluster, reference):
    changed = picture(33)
    changed.paste("red", (5, 5, 15, 15))
    cluster.chat(user(picture(33)))
    cluster.settle()
    before = cluster.count("encode", "pieces_encoded")
    reference.check(cluster.chat(user(changed)), user(changed), 16)
    cluster.settle()
    assert cluster.count("encode", "pieces_encoded") - before == 2  # the tile and the overview, of 7


def test_later_turns_reuse_the_kv_on_the_decode_node(cluster, reference):
    def counts():
        cluster.settle()
        return [cluster.count("decode", name) for name in ("local_prefills", "tokens_not_pulled")]

    messages, reply = (
        user(picture(35), "Look. " * 20),
        {"role": "assistant", "content": [{"type": "text", "text": "No."}]},
    )
    first, before = cluster.chat(messages), counts()
    for question in ("Why? " * 20, "Long. " * 150):  # the second is too long for a decode node
        messages = [*messages, reply, *user(question)]
        reference.check(answer := cluster.chat(messages), messages, 16)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > len(first["prompt_token_ids"]) - 40
    local, not_pulled = (new - old for new, old in zip(counts(), before, strict=True))
    assert local == (cluster.layout.transport != "tcp")
    assert cluster.engine == "vllm" or not_pulled > len(first["prompt_token_ids"]) - 40


def test_in_a_batch(cluster, reference):
    batch = conversations(40) + conversations(50) + conversations(40)
    for messages, completion in zip(batch, cluster.chat_at_once(batch, 40), strict=True):
        reference.check(completion, messages, 40)
    cluster.settle()
    for role, items in (("encode", "pieces_encoded"), ("decode", "tokens_computed")):
        assert cluster.count(role, "steps") < cluster.count(role, items)


def test_after_preemption(cluster, reference):
    strips = [picture(60 + i, (300, 40)) for i in range(4)]
    batch = [user("One"), user("Two"), user(strips[0], "Three"), user(strips[1], "Four"), user(*strips[2:])] * 2
    before = cluster.count("decode", "preemptions")
    for messages, completion in zip(batch, cluster.chat_at_once(batch, 300), strict=True):
        reference.check(completion, messages, 300)
    cluster.settle()
    assert cluster.count("decode", "preemptions") > before
