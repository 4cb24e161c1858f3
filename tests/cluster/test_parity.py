"""Greedy float32 tokens equal `transformers`' on every engine, topology, transport and cache state."""

from dataclasses import dataclass

import pytest

from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.media import picture, user

KV_BLOCKS = 64


SPLIT, WORKERS, MIXED = ("prefill", "decode"), ("worker",), ("prefill", "worker", "decode")
HALVES = ("worker prefill", "worker decode")


@dataclass(frozen=True)
class Layout:
    engine: str
    transport: str
    nodes_per_role: int = 1
    roles: tuple[str, ...] = SPLIT
    """Of the language nodes. A worker's duty may follow."""
    ranks: tuple[int, int] = (1, 1)
    """Of a node that prefills, and of one that only decodes."""

    def __str__(self):
        roles = {SPLIT: "split", WORKERS: "workers", MIXED: "mixed", HALVES: "halves"}[self.roles]
        return f"{self.engine}-{roles}-{self.transport}-{self.nodes_per_role}-tp{self.ranks[0]}{self.ranks[1]}"


def on_vllm(*arguments, exhaustive=True, **fields):
    marks = [pytest.mark.vllm, pytest.mark.exhaustive] if exhaustive else [pytest.mark.vllm]
    return pytest.param(Layout("vllm", *arguments, **fields), marks=marks)


LAYOUTS = [
    *(Layout("torch", transport, count) for count in (1, 2) for transport in ("shm", "tcp", "nixl")),
    Layout("torch", "shm", 2, WORKERS),
    Layout("torch", "shm", 1, MIXED),
    Layout("torch", "nixl", 1, HALVES),
    on_vllm("shm", ranks=(2, 2)),
    on_vllm("tcp", 2),
    on_vllm("nixl", ranks=(2, 1), exhaustive=False),
    on_vllm("shm", roles=WORKERS),
    on_vllm("nixl", roles=WORKERS, ranks=(2, 2)),
    on_vllm("shm", roles=MIXED),
    on_vllm("tcp", roles=HALVES),
]


def node_flags(layout, name):
    role, _, duty = name.partition(" ")
    if role == "encode":
        return role, "--encode-batch", 3
    ranks = layout.ranks[name.endswith("decode")]
    pool_bytes = "64MiB" if name.endswith("prefill") else KV_BLOCKS * tiny.KV_BLOCK_BYTES // ranks
    flags = ["--kv-cache-size", pool_bytes, "--tensor-parallel-size", ranks]
    flags += ["--duty", duty] if duty else []
    flags += [] if role == "decode" else ["--chunk-tokens", 50]
    flags += ["--async-scheduling"] if (layout.engine, role, ranks) == ("vllm", "decode", 1) else []  # as on a GPU
    return role, *flags


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def cluster(request, tiny_vlm):
    layout = request.param
    common = ["--dtype", "float32", "--device", "cpu", "--transport", layout.transport, "--threads", 1]
    kernels = ["native", "torch"][: layout.nodes_per_role]  # so that KV also goes from one layout to the other
    with Cluster(tiny_vlm, engine=layout.engine) as cluster:
        names = "encode", *layout.roles
        nodes = [(*node_flags(layout, name), *common, "--kernels", kind) for name in names for kind in kernels]
        cluster.start_roles(nodes, "--transport", layout.transport, *ALWAYS_HAND_OFF * (layout.transport == "tcp"))
        cluster.layout = layout
        yield cluster


def count_decoding(cluster, counter):
    return cluster.count("decode", counter) + cluster.count("worker", counter)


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
    expected = {
        SPLIT: {"prefill": {transport, for_kv}, "decode": {for_kv}},
        WORKERS: {"worker": {transport}},
        HALVES: {"worker": {transport, for_kv}},
        MIXED: {},  # placement decides who transfers
    }[cluster.layout.roles]
    for role, transports in {"encode": {transport}, **expected}.items():
        assert {used for node in cluster.nodes(role) for used in node["transports"]} == transports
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
        return [count_decoding(cluster, name) for name in ("local_prefills", "tokens_not_pulled")]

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
    if cluster.layout.roles == WORKERS:
        assert (local, not_pulled, cluster.count("worker", "handoffs")) == (0, 0, 0)
    elif cluster.layout.roles != MIXED:
        assert local == (cluster.layout.transport != "tcp")
        assert not_pulled > len(first["prompt_token_ids"]) - 40


def test_in_a_batch(cluster, reference):
    batch = conversations(40) + conversations(50) + conversations(40)
    for messages, completion in zip(batch, cluster.chat_at_once(batch, 40), strict=True):
        reference.check(completion, messages, 40)
    cluster.settle()
    assert cluster.count("encode", "steps") < cluster.count("encode", "pieces_encoded")
    assert count_decoding(cluster, "steps") < count_decoding(cluster, "tokens_computed")


def test_after_preemption(cluster, reference):
    strips = [picture(60 + i, (300, 40)) for i in range(4)]
    batch = [user("One"), user("Two"), user(strips[0], "Three"), user(strips[1], "Four"), user(*strips[2:])] * 2
    before = count_decoding(cluster, "preemptions")
    for messages, completion in zip(batch, cluster.chat_at_once(batch, 300), strict=True):
        reference.check(completion, messages, 300)
    cluster.settle()
    assert count_decoding(cluster, "preemptions") > before
