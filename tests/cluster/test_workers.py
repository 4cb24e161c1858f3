"""`triptych up --workers 1`, as its operator and its clients meet it. test_parity.py checks the answers further."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support import tiny
from support.cluster import Cluster, eventually, frozen
from support.media import picture, user
from support.telemetry import Scrape
from support.terminal import run

SAMPLED = {"temperature": 1, "top_p": 0.99, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def workers(tiny_vlm, engine):
    with Cluster(tiny_vlm, engine=engine) as cluster:
        flags = ["--dtype", "float32", "--device", "cpu", "--kv-cache-size", 160 * tiny.KV_BLOCK_BYTES]
        # On torch, this is the `triptych up` of `make test` that starts and restarts new interpreters.
        cluster.up("--workers", 1, *flags, "--node-wait-s", 200, forked=engine == "vllm")
        yield cluster


@pytest.fixture
def cluster(workers):
    yield workers
    workers.settle()


def test_the_fleet_is_an_encoder_and_a_worker(cluster):
    assert {node["role"]: node["duty"] for node in cluster.nodes()} == {"encode": None, "worker": "both"}
    assert cluster.node("worker")["id"] in run(cluster, "status").output


def test_a_request_is_timed_and_counted_on_the_worker_and_no_kv_moves(cluster):
    before = Scrape(cluster.http.get("/metrics"))
    answer = cluster.chat(user(picture(800), "Count me."), 9, ignore_eos=True, return_timeline=True)
    cluster.settle()
    after, prompt = Scrape(cluster.http.get("/metrics")), answer["usage"]["prompt_tokens"]

    def grown(name):
        return after.total(name, role="worker") - before.total(name, role="worker")

    def tokens(*names):
        spans = (span for span in answer["timeline"] if span["role"] == "worker" and span["name"] in names)
        return sum(span["facts"]["tokens"] for span in spans)

    assert grown("computed_tokens_total") + grown("prefix_cache_hit_tokens_total") == prompt + 8
    assert grown("queue_seconds_count") == grown("work_seconds_count") == 1
    assert after.total("nodes", node_role="worker", state="ready") == 1
    assert (tokens("prefill", "cached"), tokens("decode")) == (prompt, 8)
    assert {span["role"] for span in answer["timeline"] if span["name"] == "transfer"} == {"encode"}


def test_a_backlog_of_photos_holds_no_block_that_a_chat_needs(cluster, reference):
    photos = [user(f"{number} " + "a " * 450, picture(801 + number)) for number in range(7)]
    chat, before = user("Meanwhile " + "b " * 1700), cluster.count("worker", "preemptions")
    with ThreadPoolExecutor(1) as pool:
        with frozen(cluster.node("encode")):
            answers = pool.submit(cluster.chat_at_once, photos, 16, priority="interactive")
            eventually(lambda: (node := cluster.node("worker"))["running"] == 7 and not node["kv_blocks_used"])
            reference.check(cluster.chat(chat, 60, priority="background"), chat, 60)
            assert cluster.count("worker", "preemptions") == before
        for messages, completion in zip(photos, answers.result(), strict=True):
            reference.check(completion, messages, 16)


def test_interactive_work_takes_the_memory_of_a_background_stream_which_resumes_with_the_same_text(cluster):
    messages, before, worker = user("a " * 900), cluster.count("worker", "preemptions"), cluster.node("worker")
    with ExitStack() as stack:
        chunks = stack.enter_context(cluster.stream(messages, 1000, priority="background", **SAMPLED))
        with frozen(worker):
            urgent = stack.enter_context(cluster.abandoned(user("b " * 1700), 8, priority="interactive"))
            eventually(lambda: Scrape(cluster.http.get("/metrics")).total("requests_in_progress") == 2)
        assert urgent.recv(12) == b"HTTP/1.1 200"
        resumed = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])]
    assert resumed == cluster.tokens(messages, 1000, **SAMPLED)
    assert cluster.count("worker", "preemptions") > before


def test_interactive_prompts_that_cannot_finish_side_by_side_take_turns(cluster):
    """Each prompt takes almost half the pool."""
    unpadded = cluster.chat(user(picture(815), "a"), 1)["usage"]["prompt_tokens"]
    messages = [user(picture(816 + number), "a " * (1210 - unpadded)) for number in range(2)]
    with ThreadPoolExecutor(1) as pool:
        with frozen(cluster.node("encode")):
            answers = pool.submit(cluster.chat_at_once, messages, 200, priority="interactive", ignore_eos=True)
            eventually(lambda: cluster.node("worker")["running"] == 2)
        assert [answer["usage"]["completion_tokens"] for answer in answers.result()] == [200, 200]


def test_a_deadline_is_judged_by_the_workers_step_times(cluster):
    refused = cluster.post(user(picture(820)), 1500, ignore_eos=True, deadline_s=0.05)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "deadline_unmeetable")
    assert len(cluster.tokens(user(picture(820)), 20, ignore_eos=True, deadline_s=600)) == 20


def test_a_worker_that_is_left_out_or_limits_the_others_is_named_once(tiny_vlm):
    small, large = (["--kv-cache-size", blocks * tiny.KV_BLOCK_BYTES] for blocks in (10, 160))
    options = [("float32", *large), ("float32", *small), ("bfloat16", *large)]
    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles([("worker", "--device", "cpu", "--dtype", *each) for each in options])
        address = {node["pid"]: node["address"] for node in cluster.nodes()}
        left_out, limit = cluster.http.get("/v1/fleet").json()["warnings"]
        assert f"{address[cluster.processes[2].pid]} gets no work: it has bfloat16" in left_out
        assert f"{address[cluster.processes[1].pid]} limits every request to 160 tokens" in limit
        assert left_out in run(cluster, "status").output
        logged = cluster.log().count(left_out)
        cluster.processes[1].terminate()
        cluster.processes[1].wait(30)
        eventually(lambda: len(cluster.http.get("/v1/fleet").json()["warnings"]) == 1)
        assert logged and cluster.log().count(left_out) == logged


@pytest.mark.parametrize(
    "engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.exhaustive])], indirect=True
)
def test_a_request_outlives_its_worker(cluster):
    messages, victim = user("Go on. " * 9, picture(830)), cluster.node("worker")
    with ThreadPoolExecutor(1) as pool:
        with frozen(cluster.node("encode"), cluster.launcher):
            answer = pool.submit(cluster.tokens, messages, 40, **SAMPLED)
            eventually(lambda: cluster.node("worker")["running"])
            os.kill(victim["pid"], signal.SIGKILL)
            eventually(lambda: "no prefill or decode node is ready" in cluster.http.get("/ready").text)
        assert answer.result() == cluster.tokens(messages, 40, **SAMPLED)
    assert cluster.metric("failovers_total", cause="worker") == 1
