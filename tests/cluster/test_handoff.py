"""Hand-offs that would give a wrong answer with no error, if they were not refused."""

import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from common import wire
from common.identity import Features, piece_key
from common.rpc import protocol
from common.rpc.address import Address
from common.rpc.rooms import Fail, Ticket, new_room
from common.scheduling.sampling_params import SamplingParams
from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster, eventually, frozen
from support.media import picture, user
from support.session import session

GREEDY = SamplingParams(8, temperature=0)
NO_MEDIA = wire.encode(wire.MultimodalInputs([]))


def room_on(node):
    return Ticket(*Address.parse(node["address"]), new_room())


def prefilled(node, link, attempt, tokens):
    """The room, the KV's location and the first token."""
    work = protocol.Prefill(attempt, link.model, tokens, len(tokens), GREEDY, 0, [], room_on(node))
    assert isinstance(link.exchange(work, *NO_MEDIA), protocol.Admitted)
    return work.kv, link.receive().kv_location, link.receive().tokens[0][2]


def start_decoding(link, tokens, room, location, first):
    link.send(protocol.Decode(1, link.model, tokens, len(tokens), GREEDY, 0, [], 0, room, location))
    link.send(protocol.Start(1, first))


def test_a_pull_after_prefill_gave_the_blocks_up_fails(cluster, reference):
    messages, prefill = user("Late. " * 40), cluster.node("prefill")
    tokens = reference.generate(messages, 16)[0]
    with session(prefill) as producer, session(cluster.node("decode")) as consumer:
        handoff = prefilled(prefill, producer, 1, tokens)
        producer.send(protocol.Cancel(1))
        cluster.settle()
        start_decoding(consumer, tokens, *handoff)
        assert consumer.receive().kind is protocol.FailureKind.TRANSFER
    reference.check(cluster.chat(messages), messages, 16)


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_kv_that_vllm_has_read_is_neither_used_nor_cached_without_a_confirmation(cluster, reference):
    messages, prefill = user("Reused. " * 40), cluster.node("prefill")
    tokens, unconfirmed = reference.generate(messages, 16)[0], room_on(prefill)
    with session(prefill) as producer, session(cluster.node("decode")) as consumer:
        _, location, first = prefilled(prefill, producer, 1, tokens[::-1])  # as if the blocks had a new owner
        start_decoding(consumer, tokens, unconfirmed, location, first)
        eventually(lambda: cluster.node("decode")["running"])
        reference.check(cluster.chat(messages), messages, 16)
        producer.send(Fail(unconfirmed.bootstrap_room, "the blocks were reused"))
        assert "the blocks were reused" in consumer.receive().reason
    reference.check(cluster.chat(messages), messages, 16)


def test_an_embedding_that_does_not_fill_its_place_fails_only_its_request(cluster, reference):
    encode, prefill = cluster.node("encode"), cluster.node("prefill")
    tile, ticket = wire.Tensor("uint8", [3, tiny.TILE, tiny.TILE], os.urandom(3 * tiny.TILE**2)), room_on(encode)
    handshake = msgspec.structs.asdict(ticket)
    place = wire.MultimodalDataItem(wire.Modality.IMAGE, offsets=[(1, 64)], encode_handshake=handshake)
    with session(encode) as producer, session(prefill) as consumer:
        key = piece_key(producer.model, wire.Modality.IMAGE, Features(tile))
        producer.exchange(protocol.Offer(1, producer.model, key, tiny.ROWS, ticket.bootstrap_room))
        producer.send_features(1, ticket, tile)
        work = protocol.Prefill(1, consumer.model, [5] * 70, 70, GREEDY, 0, [key], None)
        reply = consumer.exchange(work, *wire.encode(wire.MultimodalInputs([place])))
        while not isinstance(reply, protocol.Failed):
            assert isinstance(reply, protocol.Need | protocol.Admitted)
            reply = consumer.receive()
    assert "expected 4 pages" in reply.reason
    reference.check(cluster.chat(user(picture(90))), user(picture(90)), 16)
    assert cluster.node("prefill")["id"] == prefill["id"]


def test_prefill_starts_before_the_embeddings_have_come(cluster, reference):
    messages, before = user("Early. " * 40, picture(91)), cluster.count("prefill", "tokens_computed")
    with ThreadPoolExecutor(1) as pool:
        with frozen(cluster.node("encode")):
            answer = pool.submit(cluster.chat, messages)
            eventually(lambda: cluster.count("prefill", "tokens_computed") > before)
        reference.check(answer.result(), messages, 16)


def test_a_retry_avoids_the_node_whose_transfer_failed(tiny_vlm, reference):
    nodes = [("prefill", "shm"), ("decode", "tcp"), ("decode", "shm")]
    batch = [user(f"Question {number}") for number in range(12)]
    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles(
            [(role, "--dtype", "float32", "--device", "cpu", "--transport", kind) for role, kind in nodes],
            *ALWAYS_HAND_OFF,
        )
        for messages, completion in zip(batch, cluster.chat_at_once(batch, 40), strict=True):
            reference.check(completion, messages, 40)
        assert 0 < cluster.log().count("resuming a request") <= len(batch)


def test_int8_nodes_serve_images_and_are_never_paired_with_others(tiny_vlm):
    common = ["--device", "cpu", "--threads", 1]
    int8 = [*common, "--quantization", "int8"]
    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles([("encode", *common), ("encode", *int8), ("worker", *int8, "--kv-cache-size", "4MiB")])
        cluster.chat_at_once([user(picture(seed), "What?") for seed in range(4)], 4)
        cluster.settle()
        encoded = {
            node["models"][0]["variant"].rpartition(" ")[0]: node["counters"].get("pieces_encoded", 0) > 0
            for node in cluster.nodes()
            if node["role"] == "encode"
        }
        assert encoded == {"bfloat16": False, "bfloat16 int8": True}


def test_a_node_that_cannot_map_its_peers_pool_gets_the_kv_over_tcp(tiny_vlm, reference):
    common = ["--dtype", "float32", "--device", "cpu", "--threads", 1]
    nodes = [("prefill", *common, "--kv-cache-size", "8GiB"), ("decode", *common, "--kv-cache-size", "4MiB")]
    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles(nodes, *ALWAYS_HAND_OFF)
        decode = psutil.Process(cluster.node("decode")["pid"])
        decode.rlimit(psutil.RLIMIT_AS, (decode.memory_info().vms + (2 << 30),) * 2)
        for messages in (user("Too large to map. " * 20), user("And again. " * 20)):
            reference.check(cluster.chat(messages), messages, 16)
        cluster.settle()
        assert [node["transports"] for node in cluster.nodes()] == [["tcp"]] * 2
        assert any(each.startswith("tcp instead of shm") for each in cluster.node("prefill")["fallbacks"])
        assert cluster.log().count("cannot open the pool") == 1
