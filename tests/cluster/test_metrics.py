"""Metrics and timelines, on both engines: each must add up to what the request really was."""

import asyncio
from contextlib import suppress

import pytest

from support import tiny
from support.cluster import eventually, frozen
from support.media import picture, user
from support.telemetry import Scrape
from triptych.client import Client, TriptychError

ROLES = ("encode", "prefill", "decode")
PIECES, ROW_BYTES = 7, 4 * tiny.TEXT["hidden_size"]
torch_only = pytest.mark.parametrize("engine", ["torch"], indirect=True)


def scrape(cluster):
    return Scrape(cluster.http.get("/metrics"))


def changes(cluster, action):
    before, result = scrape(cluster), action()
    cluster.settle()
    after = scrape(cluster)
    return result, lambda name, **labels: after.total(name, **labels) - before.total(name, **labels)


def kv_bytes(cluster, tokens):
    block = 32 if cluster.engine == "vllm" else 16
    return -(-tokens // block) * block // 16 * tiny.KV_BLOCK_BYTES


def test_a_request_is_counted_on_every_role(cluster):
    answer, grown = changes(cluster, lambda: cluster.chat(user(picture(700), "Count me."), 9, ignore_eos=True))
    prompt, ours = answer["usage"]["prompt_tokens"], {"model": cluster.model}
    assert grown("requests_total", status="200", **ours) == grown("requests_total") == 1
    assert (grown("input_tokens_total", **ours), grown("output_tokens_total", **ours)) == (prompt, 9)
    assert grown("time_to_first_token_seconds_count", input="media", priority="normal", **ours) == 1
    assert grown("time_between_tokens_seconds_count") == 8
    spent_s = grown("time_to_first_token_seconds_sum") + grown("time_between_tokens_seconds_sum")
    assert 0 < grown("intake_seconds_sum") < spent_s < grown("request_duration_seconds_sum")
    for role in ROLES:
        assert grown("queue_seconds_count", role=role) == grown("work_seconds_count", role=role) == 1
        assert grown("work_seconds_sum", role=role) > 0 and grown("step_seconds_count", role=role) > 0
    assert grown("encoded_pieces_total") == grown("transfer_seconds_count", role="encode", transport="shm") == PIECES
    assert grown("transfer_bytes_total", role="encode") == PIECES * -(-tiny.ROWS // 16) * 16 * ROW_BYTES
    transport = "nixl" if cluster.engine == "vllm" else "shm"
    assert grown("transfer_bytes_total", role="prefill", transport=transport) == kv_bytes(cluster, prompt)
    assert grown("computed_tokens_total", role="prefill") + grown("prefix_cache_hit_tokens_total") == prompt


def test_each_cache_counts_its_hits(cluster):
    cluster.chat(user(picture(701), "First."))
    answer, grown = changes(cluster, lambda: cluster.chat(user(picture(701), "Second."), return_timeline=True))
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert grown("prefix_cache_hit_tokens_total") == cached > 0 and grown("media_items_total", cache="hit") == 1
    assert [s["facts"] for s in answer["timeline"] if (s["role"], s["name"]) == ("prefill", "cached")] == [
        {"tokens": cached}
    ]
    _, grown = changes(cluster, lambda: cluster.chat(user("Behind other words.", picture(701))))
    assert (grown("embedding_cache_hit_pieces_total"), grown("encoded_pieces_total")) == (PIECES, 0)


def test_a_timeline_accounts_for_the_whole_request(cluster):
    assert "timeline" not in cluster.chat(user("Hi"))
    options = {"return_timeline": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with cluster.stream(user(picture(702), "When?"), 12, **options) as chunks:
        *earlier, last = chunks
    assert not any("timeline" in chunk for chunk in earlier)

    def spans(role, name):
        return [span for span in last["timeline"] if (span["role"], span["name"]) == (role, name)]

    def total(found, fact):
        return sum(span["facts"][fact] for span in found)

    prompt, (attempt,), (decode,) = (
        last["usage"]["prompt_tokens"],
        spans("router", "attempt"),
        spans("decode", "decode"),
    )
    assert total(spans("encode", "encode"), "pieces") == len(spans("encode", "transfer")) == PIECES
    assert total(spans("prefill", "prefill") + spans("prefill", "cached"), "tokens") == prompt
    assert [span["facts"]["bytes"] for span in spans("prefill", "transfer")] == [kv_bytes(cluster, prompt)]
    assert decode["facts"]["tokens"] == 11 and decode["node"] == cluster.node("decode")["id"]
    assert [len(spans(role, "queue")) for role in ROLES] == [1, 1, 1] and len(spans("router", "intake")) == 1
    for span in (each for each in last["timeline"] if each["node"]):
        assert (
            attempt["start_s"]
            <= span["start_s"]
            <= attempt["start_s"] + attempt["duration_s"] - span["duration_s"] + 1e-5
        )


@torch_only
def test_gauges_show_the_work_that_waits(cluster):
    with frozen(cluster.node("prefill")):
        assert {sample.labels["role"] for sample in scrape(cluster).samples} == {"router", "encode", "decode"}
    with frozen(cluster.node("decode")), cluster.stream(user(picture(703))):  # its KV stays on prefill
        eventually(lambda: (node := cluster.node("prefill"))["kv_blocks_used"] and not node["embedding_pages_used"])
        node, now = cluster.node("prefill"), scrape(cluster)
    assert now.total("kv_usage_ratio", role="prefill") == node["kv_blocks_used"] / node["kv_blocks_total"] > 0
    assert now.total("requests_in_progress") == now.total("running", role="prefill") == now.total("ready") == 1


@torch_only
def test_failures_are_counted_and_no_client_chooses_a_label(cluster):
    async def native():
        async with Client(cluster.url) as client:
            with suppress(TriptychError):
                await client.generate("CANARY", "Hi")

    def misbehave():
        cluster.post(user("Hi"), model="CANARY")
        cluster.post(user("Hi"), CANARY=1)
        cluster.post(user("Hi"), 500, ignore_eos=True, deadline_s=1e-4)
        cluster.http.get("/CANARY")
        asyncio.run(native())
        with frozen(cluster.node("decode")), cluster.stream(user("Hi"), ignore_eos=True) as chunks:
            next(chunks)

    _, grown = changes(cluster, misbehave)
    assert [grown("requests_total", status=str(status)) for status in (200, 400, 404, 429, 499)] == [0, 1, 2, 1, 1]
    assert grown("refusals_total", reason="deadline_unmeetable") == 1
    assert "CANARY" not in cluster.http.get("/metrics").text and scrape(cluster).total("requests_in_progress") == 0


@torch_only
def test_every_reply_has_an_id_and_a_clients_own_is_kept_if_it_is_plain(cluster):
    def id_for(given):
        return cluster.http.post("/v1/execute", json={}, headers={"X-Request-Id": given}).headers["X-Request-Id"]

    assert id_for("job-7.a:b_c") == "job-7.a:b_c"
    made = [id_for(given) for given in ("", 'a" b="c', "x" * 129, "é".encode())]
    made.append(
        cluster.openai.chat.completions.create(model=cluster.model, messages=user("Hi"), max_tokens=1)._request_id
    )
    assert len(set(made)) == 5 and all(len(each) == 32 and each.isalnum() for each in made)
