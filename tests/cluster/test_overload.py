"""One client's flood, or one heavy request, against what the router and the nodes have for everybody else."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress

import pytest

from common.api.fields import MAX_MESSAGES
from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster, eventually, frozen
from support.media import data_url, image_part, picture, saved, user

HELLO = user("Hello")
PHOTO_BYTES = 7 * 3 * tiny.TILE**2
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 200\r\n"
only_torch = pytest.mark.parametrize("engine", ["torch"], indirect=True)


@contextmanager
def router(cluster, *flags, api_key=None):
    with Cluster(cluster.model, api_key) as other:
        other.start_router([node["address"] for node in cluster.nodes()], *ALWAYS_HAND_OFF, *flags)
        yield other


@pytest.fixture(scope="module")
def tight(shared_cluster):
    limits = ["--media-buffer-size", 8 * PHOTO_BYTES, "--upload-timeout-s", 2, "--max-requests", 16]
    with router(
        shared_cluster,
        *limits,
        "--max-media-size",
        "2MiB",
        "--media-disk-size",
        "3MiB",
        "--media-networks",
        "127.0.0.1",
    ) as other:
        yield other


def connect(cluster, data=b""):
    client = socket.create_connection(("127.0.0.1", cluster.port), timeout=60)
    client.sendall(data)
    return client


def status(client):
    return int(client.recv(12).split()[1])


def test_a_backlog_of_photos_holds_no_block_on_prefill_or_decode(cluster, reference):
    chat = user("b " * 1700)
    with ExitStack() as stack:
        stack.enter_context(frozen(cluster.node("encode")))
        for number in range(20):
            stack.enter_context(cluster.abandoned(user(f"{number} " + "a " * 300, picture(900 + number))))
        eventually(lambda: (node := cluster.node("prefill"))["running"] == 20 and not node["kv_blocks_used"])
        assert not cluster.node("decode")["running"] + cluster.node("decode")["waiting"]
        reference.check(cluster.chat(chat, 60, priority="background"), chat, 60)


@only_torch
def test_a_background_flood_leaves_the_media_buffer_to_interactive_photos(cluster, tight, reference):
    photos = [user(picture(930 + number)) for number in range(5)]
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        with frozen(cluster.node("encode")):
            flood = [
                stack.enter_context(tight.abandoned(user(picture(920 + n)), priority="background")) for n in range(8)
            ]
            eventually(lambda: cluster.node("prefill")["running"] == 8)
            assert "--media-buffer-size" in tight.post(user(picture(929)), priority="background").text
            answers = pool.submit(tight.chat_at_once, photos, 16, priority="interactive")
            eventually(lambda: len(select.select(flood, [], [], 0)[0]) == 3)
        for messages, answer in zip(photos, answers.result(), strict=True):
            reference.check(answer, messages, 16)
        assert sorted(map(status, flood)) == [200] * 5 + [503] * 3


@only_torch
def test_background_downloads_leave_the_temporary_disk_to_others(cluster, tight):
    large = user(image_part(data_url(saved(picture(940)).ljust(1_700_000, b"\0"))))
    with ThreadPoolExecutor(2) as pool, socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as peers:
        unfinished = user(image_part(f"http://127.0.0.1:{server.getsockname()[1]}/"))
        flood = [pool.submit(tight.post, unfinished, priority="background") for _ in range(2)]
        for _ in flood:
            peer = peers.enter_context(server.accept()[0])
            with suppress(ConnectionError):
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2000000\r\n\r\n" + bytes(1_900_000))
        refused = next(as_completed(flood)).result()
        assert refused.status_code == 503 and "--media-disk-size" in refused.text
        assert tight.post(large).status_code == 200


@only_torch
def test_unfinished_uploads_give_their_place_to_a_new_request(cluster):
    with ExitStack() as stack:
        uploads = [stack.enter_context(connect(cluster, HEAD + b"\r\n{")) for _ in range(24)]
        eventually(lambda: cluster.metric("requests_in_progress") == 24)
        assert cluster.post(HELLO).status_code == 200
        assert list(map(status, select.select(uploads, [], [], 60)[0])) == [503]


@only_torch
@pytest.mark.parametrize("beginning", [None, HEAD + b"X-Drip: ", HEAD + b"\r\n"], ids=["silent", "headers", "body"])
def test_a_connection_that_only_drips_is_closed(tight, beginning):
    def is_closed():
        try:
            client.sendall(b"" if beginning is None else b" ")
            return not client.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    with connect(tight, beginning or b"") as client:
        client.settimeout(None)
        eventually(is_closed)


@only_torch
def test_endless_headers_are_refused(cluster):
    with connect(cluster) as client, pytest.raises(ConnectionError):
        client.sendall(HEAD + b"X-Long: " + b"a" * (64 << 20))


@only_torch
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"messages": [{"role": "user", "content": "a"}] * (MAX_MESSAGES + 1)}, 400, f"at most {MAX_MESSAGES}"),
        ({"metadata": {"a": [[]] * 500_000}}, 413, "objects and arrays"),
        ({f"f{number}": 1 for number in range(30_000)}, 400, "more than 1000 fields"),
        ({"tools": [dict.fromkeys(map(str, range(999)), 1)] * 30}, 400, "unknown fields or"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 4000}, 400, "at most 3120"),
    ],
    ids=["messages", "objects", "fields", "errors", "logprobs"],
)
def test_a_request_past_a_limit_is_told_the_limit(cluster, fields, status, cause):
    response = cluster.http.post("/v1/chat/completions", json=cluster.body(HELLO) | fields)
    assert response.status_code == status and cause in response.text


def test_a_bias_on_the_whole_vocabulary_holds_for_every_choice(cluster):
    bias = dict.fromkeys(range(tiny.VOCABULARY), -100) | {70: 0}
    answer = cluster.chat(HELLO, 3, n=3, temperature=1, logit_bias=bias, presence_penalty=1)
    assert [choice["token_ids"] for choice in answer["choices"]] == [[70] * 3] * 3


def test_a_schema_with_thousands_of_optional_properties_is_served_or_refused_at_once(cluster):
    def post(count, variants=1, is_open=False, **fields):
        names = [[f"p{variant}{number}" for number in range(count)] for variant in range(variants)]
        shared = {"type": "object", "additionalProperties": is_open}
        schema = {"anyOf": [shared | {"properties": {name: {"type": "boolean"} for name in each}} for each in names]}
        return cluster.post(
            HELLO, 24, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields
        )

    (choice,) = post(2000).raise_for_status().json()["choices"]
    assert choice["finish_reason"] == "length" or isinstance(json.loads(choice["message"]["content"]), dict)
    assert "the limit is 2000" in post(2001).text and "the limit is 1000" in post(2000, n=32).text
    assert post(2000, is_open=True).status_code == 200
    assert "the limit is 2000" in post(1500, variants=3).text and post(1000, variants=2).status_code == 200


@only_torch
def test_a_router_with_few_descriptors_answers_every_connection_and_says_why_it_refuses(cluster):
    with Cluster(cluster.model, descriptors=256) as other, ExitStack() as stack:
        other.start_router([node["address"] for node in cluster.nodes()], *ALWAYS_HAND_OFF)
        with frozen(cluster.node("prefill")):
            clients = [stack.enter_context(other.abandoned(HELLO, 1)) for _ in range(400)]
            assert status(clients.pop()) == 503
            assert other.http.get("/health").is_success
        assert set(map(status, clients)) == {200, 503} and "ulimit -n" in other.log()


@only_torch
def test_with_few_descriptors_a_background_flood_leaves_connections_for_others(cluster):
    with Cluster(cluster.model, descriptors=256) as other, ExitStack() as stack:
        other.start_router([node["address"] for node in cluster.nodes()], *ALWAYS_HAND_OFF)
        with frozen(cluster.node("prefill")):
            flood = [stack.enter_context(other.abandoned(HELLO, 1, priority="background")) for _ in range(120)]
            eventually(lambda: len(select.select(flood, [], [], 0)[0]) > 40)
            urgent = stack.enter_context(other.abandoned(HELLO, 1, priority="interactive"))
        assert status(urgent) == 200


@only_torch
def test_an_unstreamed_reply_cannot_outgrow_the_buffer(cluster):
    with router(cluster, "--body-buffer-size", "2MiB", "--max-body-size", "2MiB") as other:
        response = other.post(HELLO, 200, n=16, logprobs=True, top_logprobs=20, ignore_eos=True)
        assert response.status_code == 503 and "--body-buffer-size" in response.text
        assert other.post(HELLO, 20, logprobs=True, top_logprobs=20).status_code == 200


@only_torch
def test_a_salt_separates_every_cache(cluster):
    def reuse(**fields):
        before = cluster.metric("media_items_total", cache="hit"), cluster.count("encode", "cache_hits")
        same = cluster.chat(user(picture(950), "Again"), 1, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]
        cluster.settle()
        return (
            bool(same),
            cluster.metric("media_items_total", cache="hit") > before[0],
            cluster.count("encode", "cache_hits") > before[1],
        )

    assert reuse() == reuse(cache_salt="a") == reuse(cache_salt="b") == (False, False, False)
    assert reuse(cache_salt="a")[:2] == reuse()[:2] == (True, True)


@only_torch
def test_a_key_may_have_caches_of_its_own_and_pays_for_a_prompt_that_it_abandons(cluster, tmp_path):
    def post(key, messages, **fields):
        headers = {"Authorization": f"Bearer {key}"}
        return other.http.post("/v1/chat/completions", json=other.body(messages, 1, **fields), headers=headers)

    def is_cached(key, **fields):
        return bool(
            post(key, user("A secret. " * 20), **fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        )

    keys = '[keys.open]\nkey = "o"\n[keys.private]\nkey = "p"\nprivate_cache = true\n'
    (tmp_path / "keys.toml").write_text(keys + '[keys.limited]\nkey = "l"\ntokens_per_minute = 20\n')
    with router(cluster, "--keys-file", tmp_path / "keys.toml", api_key="o") as other:
        assert [is_cached(key) for key in "pop"] == [False, False, True]
        assert not is_cached("o", cache_salt="key private") and not is_cached("p", cache_salt="key private")
        cluster.settle()
        body = json.dumps(other.body(user("a " * 500, picture(960)))).encode()
        head = HEAD.replace(b"200", b"%d" % len(body)) + b"Authorization: Bearer l\r\n\r\n"
        with frozen(cluster.node("encode")):
            with connect(other, head + body):
                eventually(lambda: cluster.node("prefill")["embedding_pages_used"])
            eventually(lambda: not other.metric("requests_in_progress"))
        assert int(post("l", HELLO).headers["retry-after"]) > 1000


@pytest.mark.slow
def test_up_restarts_a_frozen_node_and_its_request_goes_on(tiny_vlm):
    with Cluster(tiny_vlm, patient=False) as cluster:
        cluster.up("--workers", 1, "--device", "cpu", "--threads", 1, "--node-wait-s", 200, forked=True)
        expected = cluster.tokens(HELLO)
        with frozen(victim := cluster.node("worker")):
            assert cluster.tokens(HELLO) == expected
        assert cluster.node("worker")["pid"] != victim["pid"] and "worker-1 has frozen" in cluster.log()
