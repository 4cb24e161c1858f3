"""A cluster with a secret and a key, as strangers meet it."""

import select
import socket
import threading
from contextlib import suppress

import httpx
import msgspec
import psutil
import pytest
import zmq

from common.rpc import protocol
from common.rpc.address import reserve_port
from common.rpc.peer_policy import PeerPolicy, _key_pair
from support.cluster import Cluster, eventually
from support.media import data_url, image_part, picture, user

SECRET, KEY, CANARY = "the secret of this cluster", "the-key-of-this-cluster", "CANARY"


@pytest.fixture(scope="module")
def cluster(tiny_vlm):
    with Cluster(tiny_vlm, api_key=KEY) as cluster:
        flags = ["--dtype", "float32", "--device", "cpu", "--threads", 1, "--transport", "tcp"]
        nodes = [(role, *flags, "--cluster-secret", SECRET) for role in ("encode", "prefill", "decode")]
        cluster.start_roles(nodes, "--cluster-secret", SECRET, "--api-key", KEY, "--media-hosts", "127.0.0.*")
        yield cluster


def with_own_key(client):
    client.curve_serverkey = _key_pair(SECRET, "server")[0]
    client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()


def is_answered(address, introduce):
    with zmq.Context.instance().socket(zmq.DEALER) as client, client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as end:
        client.linger = 0
        introduce(client)
        client.connect(f"tcp://{address}")
        with suppress(zmq.Again):  # a refusal may come first, and then a send would wait for ever
            client.send(msgspec.msgpack.encode(protocol.Hello(watch=True)), zmq.NOBLOCK)
        readable = zmq.select([client, end], [], [], 60)[0]
        client.disable_monitor()
        return {client: True, end: False}[readable[0]]


def test_only_those_with_the_secret_get_an_answer(cluster, reference):
    introductions = (
        PeerPolicy(SECRET).introduce,
        PeerPolicy().introduce,
        PeerPolicy(SECRET + "?").introduce,
        with_own_key,
    )
    for node in cluster.nodes():
        assert [is_answered(node["address"], each) for each in introductions] == [True, False, False, False]
    reference.check(cluster.chat(user(picture(1))), user(picture(1)), 16)


def test_a_router_with_another_secret_says_so(cluster):
    with Cluster(cluster.model) as other:
        other.start("router", "--port", other.port, "--node", cluster.node("decode")["address"])
        eventually(lambda: "the same --cluster-secret" in other.log())
        assert "the same --cluster-secret" in eventually(lambda: other.http.get("/ready").text)


def test_a_wiretap_reads_nothing(cluster):
    heard, (host, port) = bytearray(), cluster.node("decode")["address"].split(":")

    def relay():
        with tap.accept()[0] as near, socket.create_connection((host, port)) as far, suppress(ConnectionError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                heard.extend(data)
                (far if source is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        threading.Thread(target=relay, daemon=True).start()
        assert is_answered(f"127.0.0.1:{tap.getsockname()[1]}", PeerPolicy(SECRET).introduce)
    assert len(heard) > 500 and b"Hello" not in heard and b"decode" not in heard


def test_everything_listens_on_loopback(cluster):
    family = [psutil.Process(process.pid) for process in cluster.processes]
    family += [child for process in family for child in process.children(recursive=True)]
    listening = [each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"] * 4


def test_the_key_guards_every_route_but_the_probes(cluster):
    paths = {
        *cluster.http.get("/openapi.json").json()["paths"],
        "/docs",
        "/openapi.json",
        "/v1/native",
        "/",
        "/nowhere",
    }
    statuses = {path: httpx.get(cluster.url + path, trust_env=False).status_code for path in paths}
    assert {path for path, status in statuses.items() if status != 401} == {"/health", "/ready"}


def test_media_urls_are_checked_by_host_and_by_address(cluster):
    for host, cause in {"localhost": "--media-hosts", "127.0.0.1": "--media-networks"}.items():
        assert cause in cluster.post(user(image_part(f"http://{host}:{reserve_port()}/"))).text


def test_keys_prompts_and_media_stay_out_of_the_log(cluster):
    schema = {"type": "json_schema", "json_schema": {"name": CANARY, "schema": {"type": CANARY}}}
    files = [CANARY.encode() * 20, b"\x89PNG\r\n\x1a\n\0\0\0\x06" + CANARY.encode() * 9]
    media = [{"type": kind, kind: {"url": data_url(file)}} for file in files for kind in ("image_url", "video_url")]
    statuses = [cluster.post(user(CANARY, part)).status_code for part in [picture(2), *media]]
    statuses.append(cluster.post(user(image_part(f"http://{CANARY}:{CANARY}@127.0.0.1/{CANARY}"))).status_code)
    statuses += [
        cluster.post(user(CANARY), **fields).status_code for fields in ({"response_format": schema}, {CANARY: 1})
    ]
    statuses.append(cluster.http.get(f"/{CANARY}", headers={"Authorization": f"Bearer {CANARY}"}).status_code)
    assert statuses == [200, *[400] * 7, 401]
    assert "ready on" in cluster.log() and not [text for text in (SECRET, KEY, CANARY) if text in cluster.log()]


def test_the_secret_is_no_longer_suspected_once_nothing_hangs_up(tiny_vlm):
    def says(words):
        with suppress(httpx.TransportError):
            return words in cluster.http.get("/ready").text

    def hang_up_until_suspected():
        while select.select([stranger], [], [], 0)[0]:
            stranger.accept()[0].close()
        return says("--cluster-secret")

    with Cluster(tiny_vlm) as cluster:
        with socket.create_server(("127.0.0.1", reserve_port())) as stranger:
            address = "{}:{}".format(*stranger.getsockname())
            cluster.start("router", "--port", cluster.port, "--node", address, "--silence-limit-s", 1)
            eventually(hang_up_until_suspected)
        eventually(lambda: says(f"nothing answers at {address}"))
