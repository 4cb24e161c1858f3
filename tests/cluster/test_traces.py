"""Traces as a collector receives them, and logs as a pipeline parses them."""

import json
import os
import secrets
import signal

import pytest

from support.cluster import Cluster, eventually
from support.media import picture, user
from support.telemetry import Scrape, collector

CALLER = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def cluster(tiny_vlm):
    with collector() as (url, spans), Cluster(tiny_vlm) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        logs = ["--log-format", "json", "--log-level", "debug"]
        flags = ["--dtype", "float32", "--device", "cpu", "--threads", 1, *logs]
        cluster.start_roles(
            [(role, *flags) for role in ("encode", "prefill", "decode", "decode")],
            *logs,
            "--node-wait-s",
            1,
            "--otlp-endpoint",
            url,
        )
        cluster.spans = spans
        yield cluster


def traced(cluster, sampled="01"):
    trace = secrets.token_hex(16)
    cluster.http.headers.update({"traceparent": f"00-{trace}-{CALLER}-{sampled}", "X-Request-Id": f"id-{trace}"})
    return trace


def received(cluster, trace):
    """Spans are exported in order, so all are there once a later request's are."""
    later = traced(cluster)
    cluster.post([])
    eventually(lambda: any(span.trace == later for span in cluster.spans))
    return [span for span in cluster.spans if span.trace == trace]


def lines(cluster, trace):
    return [line for line in map(json.loads, cluster.log().splitlines()) if line.get("request_id") == f"id-{trace}"]


def test_one_trace_crosses_all_four_roles_under_the_callers_span(cluster):
    trace = traced(cluster)
    usage = cluster.chat(user(picture(1), "CANARY"), ignore_eos=True)["usage"]
    spans = received(cluster, trace)
    (root,), (attempt,) = (
        [span for span in spans if span.name == name] for name in ("POST /v1/chat/completions", "attempt")
    )
    assert (root.parent, attempt.parent) == (CALLER, root.id) and not any(span.has_failed for span in spans)
    assert (root.facts["gen_ai.usage.input_tokens"], root.facts["triptych.request_id"]) == (
        usage["prompt_tokens"],
        f"id-{trace}",
    )
    on_nodes = [span for span in spans if span.parent == attempt.id]
    assert {(span.service, span.name) for span in on_nodes} == {
        *((f"triptych-{role}", name) for role in ("encode", "prefill", "decode") for name in (role, "queue")),
        *((f"triptych-{role}", "transfer") for role in ("encode", "prefill")),
    }
    assert all(root.start_ns <= span.start_ns <= span.end_ns <= root.end_ns for span in spans)
    assert "CANARY" not in str(spans) + cluster.log()


def test_the_callers_sampling_decision_holds(cluster):
    trace = traced(cluster, sampled="00")
    cluster.chat(user("Hi"))
    assert received(cluster, trace) == []
    cluster.http.headers.update({"traceparent": "nonsense", "X-Request-Id": "orphan"})
    cluster.chat(user("Hi"))
    (root,) = eventually(lambda: [span for span in cluster.spans if span.facts.get("triptych.request_id") == "orphan"])
    assert root.parent == ""


def test_every_role_logs_the_request_id(cluster):
    trace = traced(cluster)
    cluster.chat(user(picture(2)), 5, ignore_eos=True)
    eventually(
        lambda: sorted(line["process"] for line in lines(cluster, trace)) == ["decode", "encode", "prefill", "router"]
    )
    (line,) = (line for line in lines(cluster, trace) if line["process"] == "router")
    assert (line["trace_id"], line["status"], line["output_tokens"], line["model"]) == (trace, 200, 5, cluster.model)


def test_a_failover_shows_in_the_trace_the_log_and_the_metrics(cluster):
    cluster.settle()  # or the other node may still report an earlier request, and be taken for the victim
    trace = traced(cluster)
    with cluster.stream(user("Go on."), 1500, ignore_eos=True) as chunks:
        for _ in range(5):
            next(chunks)
        (victim,) = eventually(lambda: [node for node in cluster.nodes("decode") if node["running"]])
        os.kill(victim["pid"], signal.SIGKILL)
        list(chunks)
    spans = received(cluster, trace)
    assert [span.has_failed for span in spans if span.name == "attempt"] == [True, False]
    decoded = {span.facts["triptych.node"]: span.facts["triptych.tokens"] for span in spans if span.name == "decode"}
    assert len(decoded) == 2 and decoded[victim["id"]] > 0 and sum(decoded.values()) == 1500 - 2
    assert any(line["level"] == "warning" and "resuming" in line["message"] for line in lines(cluster, trace))
    metrics = Scrape(cluster.http.get("/metrics"))
    assert metrics.total("failovers_total") == metrics.total("failovers_total", cause="decode") == 1


def test_a_stream_that_loses_its_last_node_is_a_failure_with_a_timeline(cluster):
    trace, node = traced(cluster), cluster.node("decode")
    with cluster.stream(user("Go on."), 1500, ignore_eos=True, return_timeline=True) as chunks:
        next(chunks)
        os.kill(node["pid"], signal.SIGKILL)
        *_, last = chunks
    assert f"nothing answers at {node['address']}" in last["error"]["message"]
    assert any("interrupted" in span["facts"] for span in last["timeline"])
    eventually(lambda: ("warning", 503) in [(line["level"], line.get("status")) for line in lines(cluster, trace)])
    metrics = Scrape(cluster.http.get("/metrics"))
    assert (metrics.total("requests_total", status="503"), metrics.total("refusals_total"), metrics.total("ready")) == (
        1,
        0,
        0,
    )


def test_a_router_that_ends_sends_its_last_spans(cluster):
    trace = traced(cluster)
    cluster.post([])
    cluster.processes[-1].terminate()
    assert cluster.processes[-1].wait(30) == 0 and [span for span in cluster.spans if span.trace == trace]
