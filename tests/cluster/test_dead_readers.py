"""Over TCP, a NIXL read is answered by the producer, which must outlive a reader that is no longer there."""

import os

import msgspec
import psutil
import zmq

from common import wire
from common.identity import Features, piece_key
from common.rpc import protocol
from common.rpc.address import Address, reserve_port
from common.rpc.rooms import Ask, Capabilities, NixlHandle, Part, Ticket, Transport, new_room
from support import tiny
from support.cluster import Cluster, frozen
from support.nixl_reader import nixl_reader
from support.session import session


def embeddings_of_an_encoder(cluster):
    cluster.start_roles([("encode", "--dtype", "float32", "--device", "cpu", "--transport", "nixl")])
    node, tile = cluster.node("encode"), wire.Tensor("uint8", [3, 96, 96], os.urandom(3 * 96**2))
    ticket = Ticket(*Address.parse(node["address"]), new_room())
    with session(node) as router, session(node) as consumer:
        key = piece_key(router.model, wire.Modality.IMAGE, Features(tile))
        router.exchange(protocol.Offer(1, router.model, key, tiny.ROWS, ticket.bootstrap_room))
        router.send_features(1, ticket, tile)
        part = consumer.exchange(Ask(ticket.bootstrap_room, Capabilities(Transport.NIXL, None, [], True)))
    assert isinstance(part, Part)
    return part.descriptor.handle


def kv_of_vllm(cluster):
    port = reserve_port()
    cluster.start_roles([("prefill", "--dtype", "float32", "--kv-cache-size", "4MiB", "--kv-port", port)])
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(f"tcp://127.0.0.1:{port}")
        socket.send(msgspec.msgpack.encode((b"get_meta_msg", 0, 0)))
        rank = msgspec.msgpack.decode(msgspec.msgpack.decode(socket.recv_multipart()[0])["agent_metadata_bytes"])
    return NixlHandle(rank["agent_metadata"], rank["kv_caches_base_addr"][0], None)


def test_a_producer_outlives_a_reader_that_dies_before_the_answer(tiny_vlm, engine, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp")  # as between hosts
    with Cluster(tiny_vlm, engine=engine) as cluster, nixl_reader() as dying, nixl_reader() as living:
        handle = kv_of_vllm(cluster) if engine == "vllm" else embeddings_of_an_encoder(cluster)
        (node,) = cluster.nodes()
        for reader in (dying, living):
            reader.read(handle)
        with frozen(node, *({"pid": rank.pid} for rank in psutil.Process(node["pid"]).children())):
            dying.begin(handle)
            dying.kill()
        for _ in range(3):
            living.read(handle)
        assert cluster.processes[0].poll() is None
