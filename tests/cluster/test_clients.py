"""Priorities, fair shares, limits and deadlines, on real nodes. No test asserts how long anything takes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from common.rpc.address import Address
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.tenant import Priority, Tenant
from router.cluster.fleet import Fleet
from router.deadlines.policy import Reservation
from router.generation.retry_loop import Answer, Generator
from router.request import Prompt
from router.settings import ServingSettings
from support.cluster import PATIENT, Cluster, eventually, frozen
from support.media import picture, user
from triptych.client import Client, TriptychError

HELLO, DEADLINE_S = user("Hello"), 1.5
KEYS = """
[keys.flood]
key = "flood"
[keys.guest]
key = "guest"
max-priority = "normal"
[keys.rare]
key = "rare"
requests_per_minute = 2
[keys.brief]
key = "brief"
tokens_per_minute = 100
"""


@pytest.fixture(scope="module")
def keyed(shared_cluster, tmp_path_factory):
    """A second router over the same nodes."""
    (config := tmp_path_factory.mktemp("keys") / "triptych.toml").write_text(KEYS)
    with Cluster(shared_cluster.model, api_key="flood") as other:
        addresses = [node["address"] for node in shared_cluster.nodes()]
        other.start_router(addresses, "--config", config, "--admin-key", "admin", "--max-requests", 16)
        yield other


def preemptions(cluster):
    return cluster.count("prefill", "preemptions") + cluster.count("decode", "preemptions")


def held(cluster):
    node = cluster.node("prefill")
    return node["running"] + node["waiting"]


def post(router, key, messages=HELLO, max_tokens=4, **fields):
    body = router.body(messages, max_tokens, **fields)
    return router.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})


def test_interactive_work_takes_the_kv_of_background_work_which_resumes_with_the_same_text(cluster):
    messages = [user(f"{number} " + "a " * 500) for number in range(4)]
    fields = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "priority": "background"}
    alone = [cluster.tokens(each, 100, **fields) for each in messages]
    cluster.settle()
    before = preemptions(cluster)
    with ThreadPoolExecutor(5) as pool, frozen(cluster.node("decode")):
        # 4 x 39 of the pool's 160 blocks, so they never preempt each other
        background = [pool.submit(cluster.tokens, each, 100, **fields) for each in messages]
        eventually(lambda: cluster.node("prefill")["running"] == 4)
        urgent = pool.submit(cluster.chat, user("b " * 1500), 8, priority="interactive")
        eventually(lambda: preemptions(cluster) > before)
    assert urgent.result() and [each.result() for each in background] == alone


def test_interactive_work_takes_the_kv_of_an_attempt_that_nobody_reads(cluster):
    async def stall():
        fleet = Fleet([Address.parse(node["address"]) for node in cluster.nodes()], 60, PATIENT)
        discovery = asyncio.create_task(fleet.discover())
        await asyncio.to_thread(eventually, lambda: len(fleet.nodes) == 3)
        prompt = Prompt(fleet.nodes[0].status.models[0].id, [7] * 1500, [])
        tenant = Tenant(priority=Priority.BACKGROUND)
        with ThreadPoolExecutor(1) as pool, frozen(cluster.node("decode")):  # so that the KV stays on prefill
            generator = Generator(fleet, ServingSettings())
            await anext(
                unread := generator.tokens(Answer(prompt), SamplingParams(9), 0, Reservation(tenant, None, 0, 0, 0))
            )
            urgent = pool.submit(cluster.chat, user("c " * 1500), 1, priority="interactive")
            await asyncio.wait_for(asyncio.wrap_future(urgent), 60)
        await unread.aclose()
        discovery.cancel()
        for node in fleet.nodes:
            node.close()

    before = cluster.count("prefill", "preemptions")
    asyncio.run(stall())
    cluster.settle()
    assert cluster.count("prefill", "preemptions") == before + 1


def test_interactive_requests_without_max_tokens_run_side_by_side(cluster):
    fields = {"ignore_eos": True, "priority": "interactive", "stream": True}
    with cluster.abandoned(HELLO, None, **fields), cluster.abandoned(HELLO, None, **fields):
        eventually(lambda: cluster.node("decode")["running"] == 2)


def test_interactive_work_is_never_preempted(cluster):
    fields = {"ignore_eos": True, "priority": "Interactive"}
    alone, before = cluster.tokens(HELLO, 400, **fields), cluster.count("decode", "preemptions")
    assert [c["choices"][0]["token_ids"] for c in cluster.chat_at_once([HELLO] * 8, 400, **fields)] == [alone] * 8
    cluster.settle()
    assert cluster.count("decode", "preemptions") == before


def test_an_interactive_photo_overtakes_background_photos(cluster):
    ended = []

    def ask(seed, priority):
        body, headers = cluster.body(user(picture(seed)), 1), {"X-Triptych-Priority": priority}
        status = cluster.http.post("/v1/chat/completions", json=body, headers=headers).status_code
        ended.append(seed)
        return status

    with ThreadPoolExecutor(7) as pool, frozen(cluster.node("encode")):
        answers = [pool.submit(ask, seed, "background") for seed in range(40, 46)]
        eventually(lambda: held(cluster) == 6)
        answers.append(pool.submit(ask, 46, "interactive"))
        eventually(lambda: held(cluster) == 7)
    assert [answer.result() for answer in answers] == [200] * 7 and ended.index(46) <= 1


def test_a_flood_neither_locks_another_key_out_nor_goes_before_it(cluster, keyed):
    ended = []

    def ask(key, number):
        assert post(keyed, key, user(f"{number} {key} " + "a " * 1000), 2).status_code == 200
        ended.append(key)

    with ThreadPoolExecutor(17) as pool, frozen(cluster.node("decode")):
        answers = [pool.submit(ask, "flood", number) for number in range(16)]
        eventually(lambda: held(cluster) == 16)
        assert post(keyed, "flood").json()["error"]["code"] == "overloaded"
        answers.append(pool.submit(ask, "guest", 0))
        eventually(lambda: held(cluster) == 17)
    assert [answer.exception() for answer in answers] == [None] * 17
    assert ended.index("guest") < 5


def test_limits_answer_429_with_the_time_to_wait(cluster, keyed):
    assert [post(keyed, "rare").status_code for _ in range(2)] == [200, 200]
    refusal = post(keyed, "rare")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 1 < int(refusal.headers["retry-after"]) <= 30
    assert post(keyed, "guest").status_code == 200

    batch = {"request_id": "r", "model": keyed.model, "messages": [{"role": "user", "content": "a " * 300}]}
    batch |= {"estimated_tokens": 1, "sampling": {"max_tokens": 1}}
    replies = [keyed.http.post("/v1/execute", json=batch, headers={"Authorization": "Bearer brief"}) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [200, 429]
    assert int(replies[1].headers["retry-after"]) > 60  # the low estimate left a debt


def test_what_each_key_may_do(cluster, keyed):
    async def kind(key, call):
        async with Client(keyed.url, key) as client:
            with pytest.raises(TriptychError) as caught:
                await call(client)
        return caught.value.kind

    assert asyncio.run(kind("wrong", Client.describe_fleet)) == "Unauthorized"
    for verb in (Client.load_model, Client.unload_model):
        kinds = [asyncio.run(kind(key, lambda client, verb=verb: verb(client, "x"))) for key in ("flood", "admin")]
        assert kinds == ["Unauthorized", "UnknownModel"]
    assert [post(keyed, key, service_tier="priority").status_code for key in ("guest", "flood", "x")] == [403, 200, 401]


def test_a_deadline_that_cannot_be_met_starts_no_work_and_is_not_retried(cluster):
    cluster.settle()
    before = [node["counters"] for node in cluster.nodes()]
    request = {"model": cluster.model, "messages": user(picture(47)), "max_tokens": 1500}
    with pytest.raises(openai.RateLimitError, match="not started") as caught:
        cluster.openai.with_options(max_retries=2).chat.completions.create(
            **request, extra_body={"ignore_eos": True}, extra_headers={"X-Triptych-Deadline-S": "0.05"}
        )
    assert caught.value.code == "deadline_unmeetable"
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"
    cluster.settle()
    assert [node["counters"] for node in cluster.nodes()] == before


def test_work_that_has_started_outlives_its_deadline(cluster):
    with ExitStack() as stack:
        with frozen(cluster.node("decode")):
            chunks = stack.enter_context(cluster.stream(HELLO, 2, deadline_s=DEADLINE_S))
            first = next(chunks)
            time.sleep(DEADLINE_S)  # it has started, and now it is late
        assert sum(len(chunk["choices"][0].get("token_ids", [])) for chunk in (first, *chunks)) == 2
