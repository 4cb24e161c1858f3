"""SIGTERM, and clients that stop reading. `make chaos` restarts every process under load."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.cluster import ALWAYS_HAND_OFF, Cluster, eventually, frozen
from support.media import image_part, picture, user
from triptych.client import Client, Sampling, TriptychError

HELLO = user("Hello")


@pytest.fixture
def router(cluster):
    """Starts a second router over the same nodes."""
    with Cluster(cluster.model) as other:
        yield (
            lambda *flags: (
                other.start_router([node["address"] for node in cluster.nodes()], *ALWAYS_HAND_OFF, *flags) or other
            )
        )


def test_a_router_takes_no_new_work_and_finishes_what_it_has(cluster, router, reference):
    async def native():
        async with Client(leaving.url) as client:
            # Greedy, because a first token that prints nothing would not be sent, and decode is frozen.
            stream = client.stream(cluster.model, "Hi", sampling=Sampling(max_tokens=9, temperature=0))
            await anext(stream)
            await asyncio.to_thread(eventually, lambda: leaving.http.get("/ready").status_code == 503)
            with pytest.raises(TriptychError, match="shutting down"):
                await client.generate(cluster.model, "Hi")
            refused.append(True)
            return [tokens async for tokens in stream][-1]

    leaving, refused = router(), []
    with ThreadPoolExecutor(2) as pool:
        with frozen(cluster.node("decode")):
            answer, last = pool.submit(leaving.chat, HELLO), pool.submit(asyncio.run, native())
            eventually(lambda: cluster.node("prefill")["running"] == 2)
            leaving.processes[0].terminate()
            eventually(lambda: refused)
            response = leaving.post(HELLO)
            assert (response.status_code, response.headers["connection"]) == (503, "close")
            assert leaving.http.get("/health").status_code == 200
        reference.check(answer.result(), HELLO, 16)
        assert last.result().usage.output_tokens == 9
    assert leaving.processes[0].wait(30) == 0


def test_an_upload_hears_that_the_router_is_draining(cluster, router):
    leaving = router()
    with frozen(cluster.node("decode")), leaving.abandoned(HELLO):
        eventually(lambda: cluster.node("prefill")["running"])
        leaving.processes[0].terminate()
        eventually(lambda: leaving.http.get("/ready").status_code == 503)
        assert status_of_upload(socket.create_connection(("127.0.0.1", leaving.port), 60)) == b"503"


def test_a_connection_that_was_opened_just_before_sigterm_gets_an_answer(router):
    leaving = router()
    client = socket.create_connection(("127.0.0.1", leaving.port), 60)
    leaving.processes[0].terminate()
    eventually(lambda: not accepts(leaving.port))
    assert status_of_upload(client) == b"503" and leaving.processes[0].wait(30) == 0


def status_of_upload(client, size=16 << 20):
    """As a proxy does, this writes all before it reads. The body is more than the kernel buffers."""
    with client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % size)
        client.sendall(b" " * size)
        return client.makefile("rb").readline().split()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_drain_that_runs_out_of_time_tells_every_request(cluster, router):
    leaving = router("--drain-timeout-s", 0.1, "--media-networks", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as site, ThreadPoolExecutor(1) as pool:
        downloading = pool.submit(leaving.post, user(image_part(f"http://127.0.0.1:{site.getsockname()[1]}/")))
        with site.accept()[0], frozen(cluster.node("decode")), leaving.stream(HELLO) as chunks:
            leaving.processes[0].terminate()
            assert list(chunks)[-1]["error"]["code"] == downloading.result().json()["error"]["code"] == "draining"
    assert leaving.processes[0].wait(30) == 0 and "Traceback" not in leaving.log()


def test_nodes_free_what_a_killed_router_owned(cluster, router):
    doomed = router()
    with frozen(cluster.node("encode")), doomed.abandoned(user(picture(86))):
        eventually(lambda: cluster.node("prefill")["embedding_pages_used"])
        psutil.Process(doomed.processes[0].pid).kill()
        eventually(lambda: not cluster.node("prefill")["embedding_pages_used"] + cluster.node("prefill")["running"])


def test_a_stalled_reader_holds_no_node_and_loses_its_place_in_the_end(cluster, router, reference):
    other = router("--max-requests", 1, "--stall-timeout-s", 5)
    fields = {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "n": 8}
    with other.abandoned(HELLO, 600, **fields) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        eventually(lambda: cluster.node("decode")["running"])
        assert other.post(HELLO, priority="background").status_code == 503
        reference.check(cluster.chat(HELLO), HELLO, 16)
        eventually(lambda: other.post(HELLO, priority="background").status_code == 200)
        with pytest.raises(ConnectionResetError):
            while client.recv(1 << 20):
                pass
