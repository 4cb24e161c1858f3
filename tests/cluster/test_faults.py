"""Cancels, bad messages and lost nodes. The `cluster` fixture checks after each that every pool is whole."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import pytest

from common import wire
from common.identity import Features, ModelId, piece_key
from common.rpc import protocol
from common.rpc.rooms import new_room
from common.scheduling.sampling_params import SamplingParams
from support import tiny
from support.cluster import ALWAYS_HAND_OFF, HELD, Cluster, eventually, frozen
from support.hanging_up import UNDER_WAY, tokens_after_hanging_up
from support.media import data_url, image_part, picture, saved, user
from support.session import session


def all_ready(cluster):
    return eventually(lambda: [node["state"] for node in cluster.nodes()] == ["ready"] * 3, timeout_s=120)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_decoding(cluster, stream):
    assert tokens_after_hanging_up(cluster, user("Hi"), stream=stream, temperature=1, top_p=0.99) < UNDER_WAY


def test_a_disconnect_frees_nodes_that_wait_for_an_encoder(cluster):
    with frozen(cluster.node("encode")):
        with cluster.abandoned(user(picture(80))):
            eventually(lambda: cluster.node("prefill")["embedding_pages_used"])
        eventually(lambda: not any(cluster.node("prefill")[name] for name in HELD))


def test_a_disconnect_frees_kv_that_decode_never_took(cluster):
    with frozen(cluster.node("decode")):
        with cluster.stream(user(picture(81))) as chunks:
            next(chunks)  # the first token does not wait for decode
            eventually(lambda: cluster.node("prefill")["kv_blocks_used"])
        eventually(lambda: not cluster.node("prefill")["kv_blocks_used"])


def test_a_full_router_answers_503_at_once(cluster):
    with ExitStack() as stack:
        stack.enter_context(frozen(cluster.node("decode")))
        for _ in range(24):
            stack.enter_context(cluster.abandoned(user("Hi")))
        eventually(lambda: cluster.node("prefill")["running"] == 24)
        response = cluster.post(user("Hi"))
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_nodes_outlive_malformed_frames(cluster, reference):
    before = cluster.nodes()
    for target in before:
        for garbage in (b"", b"\xc1", b"\x91\xa7Unknown", b"\x92\xa6Cancel\xa1x", b"\xdd\xff\xff\xff\xff"):
            with session(target) as link:
                assert "malformed" in link.exchange(garbage).reason
    reference.check(cluster.chat(user(picture(82))), user(picture(82)), 16)
    assert [node["id"] for node in cluster.nodes()] == [node["id"] for node in before]


@pytest.mark.parametrize("cause", ["malformed", "one item", "match their key", "must be uint8", "the tower gave"])
def test_a_bad_piece_fails_with_its_reason(cluster, cause):
    edge = 8 if cause == "must be uint8" else tiny.TILE
    tile, room = wire.Tensor("uint8", [3, edge, edge], os.urandom(3 * edge * edge)), new_room()
    items = [wire.MultimodalDataItem(wire.Modality.IMAGE, feature=tile)] * (2 if cause == "one item" else 1)
    request = wire.EncodeRequest(request_id="r", bootstrap_host="", bootstrap_port=0, bootstrap_room=room, items=items)
    with session(cluster.node("encode")) as link:
        key = b"other" if cause == "match their key" else piece_key(link.model, wire.Modality.IMAGE, Features(tile))
        rows = tiny.ROWS + (cause == "the tower gave")
        assert link.exchange(protocol.Offer(1, link.model, key, rows, room)) == protocol.Miss(1, room)
        assert (
            cause
            in link.exchange(protocol.Features(1), *wire.encode(request)[: 1 if cause == "malformed" else 3]).reason
        )


def test_prefill_refuses_bad_work_and_frees_that_of_a_vanished_router(cluster):
    empty = wire.encode(wire.MultimodalInputs([]))
    with session(cluster.node("prefill")) as link:

        def work(tokens, model=link.model, kv=None):
            return protocol.Prefill(1, model, tokens, len(tokens), SamplingParams(2), 0, [], kv)

        assert "vocabulary" in link.exchange(work([10**6]), *empty).reason
        assert "do not fit" in link.exchange(work([1] * tiny.CONTEXT), *empty).reason
        assert "does not serve" in link.exchange(work([1], ModelId(link.model.name, "other")), *empty).reason
        assert isinstance(link.exchange(work([1], kv=protocol.Ticket("", 0, new_room())), *empty), protocol.Admitted)
        eventually(lambda: cluster.node("prefill")["kv_blocks_used"])


def test_a_stream_goes_on_when_its_decode_node_dies(cluster):
    fields = {"temperature": 1, "top_k": 50, "top_p": 0.99, "seed": 1, "max_tokens": 600, "ignore_eos": True}
    expected, victim = cluster.tokens(user(picture(83)), **fields), cluster.node("decode")
    before = cluster.metric("failovers_total", cause="decode")
    with cluster.stream(user(picture(83)), **fields) as chunks:
        next(chunks)
        tokens = [token for _ in range(5) for token in next(chunks)["choices"][0]["token_ids"]]
        with frozen(cluster.launcher):
            os.kill(victim["pid"], signal.SIGKILL)
            eventually(lambda: "no decode node is ready" in cluster.http.get("/ready").text)
        tokens += [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert tokens == expected and cluster.metric("failovers_total", cause="decode") == before + 1
    assert cluster.node("decode")["id"] != victim["id"]


def test_a_stream_goes_on_when_prefill_dies_before_decode_has_the_kv(cluster, reference):
    messages, victim = user(picture(85)), cluster.node("prefill")
    with ExitStack() as stack:
        with frozen(cluster.node("decode")):
            chunks = stack.enter_context(cluster.stream(messages))
            first = next(chunks)
            os.kill(victim["pid"], signal.SIGKILL)
        tokens = [token for chunk in (first, *chunks) for token in chunk["choices"][0].get("token_ids", [])]
    assert tokens == reference.generate(messages, 16)[1]
    all_ready(cluster)


def test_a_request_outlives_a_frozen_encoder_and_a_dead_prefill_node(cluster, reference):
    messages, addresses = user(picture(84)), [node["address"] for node in cluster.nodes()]
    with Cluster(cluster.model, patient=False) as router, ThreadPoolExecutor(1) as pool:
        router.start_router(addresses, *ALWAYS_HAND_OFF, "--node-wait-s", 200)
        router.chat(user(picture(87)), 1)  # so that no media worker has to start while the encoder's silence counts
        cluster.settle()
        with frozen(cluster.node("encode")):
            answer = pool.submit(router.chat, messages)
            eventually(lambda: cluster.node("prefill")["embedding_pages_used"])
            os.kill(cluster.node("prefill")["pid"], signal.SIGKILL)
            eventually(lambda: not router.nodes("encode"))
        reference.check(answer.result(), messages, 16)
    all_ready(cluster)
    assert not list(Path("/dev/shm").glob("triptych-*"))


def test_a_burst_of_large_images_loses_no_request_and_no_node(cluster):
    ids, logged = [node["id"] for node in cluster.nodes()], len(cluster.log())
    burst = [user(image_part(data_url(saved(picture(seed, (5000, 4000)), "JPEG")))) for seed in range(100, 108)]
    with ThreadPoolExecutor(1) as pool:
        answers, probes = pool.submit(cluster.chat_at_once, burst, 2), 0
        while not wait([answers], 0.05).done:
            probes += cluster.http.get("/ready").raise_for_status().is_success
    assert len(answers.result()) == 8 and probes > 1
    assert [node["id"] for node in cluster.nodes()] == ids and "resuming" not in cluster.log()[logged:]
