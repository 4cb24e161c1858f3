"""The CPU overlay's pods, run as processes. Only the model is changed, to a tiny one. The tests build on each other."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from k8s.pods import MODELS, SECRET, Namespace, tiny_models
from k8s.tools import TOOLS, components_for, of_kind, render, running
from support.cluster import eventually
from support.hosts import network
from support.media import picture, user
from support.telemetry import Scrape
from triptych.client import Client

pytestmark = pytest.mark.k8s

MODEL, HELLO = f"{MODELS}/vlm", user("Hello")


@pytest.fixture(scope="module")
def fleet(tiny_vlm, tmp_path_factory):
    objects = render("cpu", components_for("cpu"))
    models = tiny_models(objects, tiny_vlm, tmp_path_factory.mktemp("models"))
    deployments = of_kind(objects, "Deployment").items()
    roles = [
        name.removeprefix("triptych-") for name, each in deployments for _ in range(each["spec"].get("replicas", 1))
    ]
    with network("client", "spare", *(f"pod{n}" for n in range(len(roles)))) as hosts, ExitStack() as stack:
        namespace = Namespace(objects, tmp_path_factory.mktemp("namespace"), models, stack)
        pods = [namespace.start(role, hosts[f"pod{number}"]) for number, role in enumerate(roles)]
        stack.enter_context(hosts["client"].entered())
        for probe in ("startup", "readiness"):
            eventually(lambda probe=probe: all(pod.passes(probe) for pod in pods), timeout_s=280)
        headers = {"Authorization": f"Bearer {SECRET['api-key']}"}
        routers = [pod.url("http") for pod in pods if pod.role == "router"]
        routers = [httpx.Client(base_url=url, headers=headers, timeout=200, trust_env=False) for url in routers]
        yield SimpleNamespace(namespace=namespace, hosts=hosts, routers=routers)


def chat(router, messages, max_tokens=16, **fields):
    body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
    return router.post("/v1/chat/completions", json=body | fields).raise_for_status().json()


def scrape(pod):
    return Scrape(httpx.get(pod.url("metrics") + "/metrics", trust_env=False))


def slow_first_tokens(pods):
    """How many text requests have waited for longer than the alert allows."""
    name, scrapes = "time_to_first_token_seconds_bucket", [scrape(pod) for pod in pods if pod.role == "router"]
    return sum(each.total(name, input="text", le="+Inf") - each.total(name, input="text", le="2.5") for each in scrapes)


def addresses(router, role):
    return {node["address"].split(":")[0] for node in router.get("/v1/fleet").json()["nodes"] if node["role"] == role}


@contextmanager
def traffic(fleet):
    """Overlapping streams through both routers, so that no decode node is ever idle. All must be alike."""
    is_over, options = threading.Event(), {"max_tokens": 200, "ignore_eos": True}
    expected = chat(fleet.routers[0], HELLO, **options)["choices"]

    def client(router):
        while not is_over.is_set():
            assert chat(router, HELLO, **options)["choices"] == expected

    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(client, fleet.routers * 4)
        try:
            yield
        finally:
            is_over.set()
        list(clients)


def test_both_routers_answer_as_the_reference(fleet, reference):
    assert len(fleet.routers) == 2 and all(pod.passes("liveness") for pod in fleet.namespace.pods)
    for router in fleet.routers:
        reference.check(chat(router, user(picture(1), "What is this?")), user(picture(1), "What is this?"), 16)
        assert router.get("/metrics", headers={"Authorization": ""}).status_code == 401
    nodes = fleet.routers[0].get("/v1/fleet").json()["nodes"]
    assert [(node["kernels"], node["fallbacks"], node["transports"]) for node in nodes] == [("native", [], ["tcp"])] * 3


def test_prometheus_answers_every_query_of_the_dashboard_the_alerts_and_the_scalers(fleet, tmp_path):
    objects, pods = fleet.namespace.objects, fleet.namespace.pods
    rules = of_kind(objects, "PrometheusRule")["triptych"]["spec"]
    monitor = of_kind(objects, "PodMonitor")["triptych"]["spec"]["podMetricsEndpoints"][0]
    targets = {
        "targets": [pod.url(monitor["port"]).removeprefix("http://") for pod in pods],
        "labels": {"namespace": "triptych"},
    }
    job = {"job_name": "triptych/triptych", "scrape_interval": "1s", "static_configs": [targets]}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "scrape_configs": [job]}))
    dashboard = json.loads(of_kind(objects, "ConfigMap")["triptych-dashboard"]["data"]["triptych.json"])
    drawn = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    drawn = [each.replace("$job", ".*").replace("$__rate_interval", "5m") for each in drawn]
    scaled = [
        t["metadata"]["query"] for each in of_kind(objects, "ScaledObject").values() for t in each["spec"]["triggers"]
    ]
    alerts = {rule["alert"]: rule["expr"] for rule in rules["groups"][0]["rules"]}
    command = [TOOLS / "prometheus", f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
    chat(fleet.routers[0], HELLO)  # a rate needs the series from the first scrape on
    before = slow_first_tokens(pods)
    with running(command, tmp_path / "log"), httpx.Client(base_url="http://127.0.0.1:9090", trust_env=False) as http:

        def query(expression):
            return http.get("/api/v1/query", params={"query": expression}).raise_for_status().json()["data"]["result"]

        def has_scraped_all_thrice():
            with suppress(httpx.HTTPError):
                return len(query("sum_over_time(up[5m]) >= 3")) == len(pods)

        eventually(has_scraped_all_thrice)
        fleet.routers[0].get("/v1/models", headers={"Authorization": ""})
        chat(fleet.routers[0], user(picture(2)))
        chat(fleet.routers[0], HELLO)
        eventually(lambda: query("sum(increase(triptych_requests_total[5m])) > 0"))
        eventually(lambda: all(query(each) for each in drawn if "refusals" in each))
        assert [each for each in drawn if not query(each)] == [] and len(drawn) > 25
        assert [len(query(each)) for each in scaled] == [1] * 5
        names = set(
            re.findall(
                r"\b(?:triptych|process)_\w+",
                " ".join([*drawn, *scaled, *alerts.values(), str(dashboard["templating"])]),
            )
        )
        assert [name for name in names if not query(name)] == []
        eventually(lambda: query('sum(increase(triptych_time_to_first_token_seconds_count{input="text"}[5m])) > 0'))
        due = ["TriptychSlowFirstToken"] * (slow_first_tokens(pods) > before)  # as the routers themselves timed it
        assert [name for name, expression in alerts.items() if query(expression)] == due
        assert len(http.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]) == len(alerts)
        assert len(query("triptych_kv_usage_ratio")) == 2, "routers must not repeat what nodes expose themselves"


def test_a_model_is_loaded_from_the_edited_registry_and_its_host_exposes_its_metrics(fleet):
    async def load():
        async with Client(str(fleet.routers[0].base_url), SECRET["admin-key"]) as client:
            await client.load_model("poet")

    with (fleet.namespace.folder / "registry/models.toml").open("a") as registry:
        registry.write(f'[models.poet.revisions.v1]\nsource = "{MODELS}/poet"\nkv_cache_size = "8MiB"\n')
    asyncio.run(load())
    answer = chat(fleet.routers[1], HELLO, model="poet", priority="background")  # so decode never prefills it
    assert answer["choices"][0]["message"]["content"] == "I am a poet"
    (decode,) = (pod for pod in fleet.namespace.pods if pod.role == "decode")
    assert scrape(decode).total("computed_tokens_total", model="poet", revision="v1") == 2


def test_a_replica_replaces_another_under_load_with_no_restart(fleet):
    (old,) = (pod for pod in fleet.namespace.pods if pod.role == "decode")
    new = fleet.namespace.start("decode", fleet.hosts["spare"])
    eventually(lambda: new.passes("liveness"), timeout_s=200)
    assert not new.passes("readiness")
    eventually(lambda: new.passes("startup"), timeout_s=200)
    assert {sample.labels.get("model") for sample in scrape(new).samples} == {MODEL, "poet"}
    with traffic(fleet):
        eventually(lambda: scrape(new).total("computed_tokens_total") > 0)
        fleet.namespace.remove(old)
        eventually(lambda: all(addresses(router, "decode") == {new.host.address} for router in fleet.routers))
        assert old.passes("liveness")
    eventually(lambda: scrape(old).total("running") == 0)
    assert chat(fleet.routers[0], HELLO, model="poet")["choices"][0]["message"]["content"] == "I am a poet"
    old.terminate()
    assert old.process.wait(30) == 0


def test_routers_stay_in_their_service_while_a_role_is_missing(fleet):
    (encode,) = (pod for pod in fleet.namespace.pods if pod.role == "encode")
    encode.terminate()
    assert encode.process.wait(30) == 0
    fleet.namespace.remove(encode)
    eventually(lambda: all(not addresses(router, "encode") for router in fleet.routers))
    assert all(pod.passes("readiness") for pod in fleet.namespace.pods) and chat(fleet.routers[0], HELLO)["choices"]


def test_every_pod_logs_only_json_and_ends_cleanly(fleet):
    for pod in fleet.namespace.pods:
        pod.terminate()
    assert [pod.process.wait(30) for pod in fleet.namespace.pods] == [0] * 4
    for pod in fleet.namespace.pods:
        assert {json.loads(line)["level"] for line in pod.log.read_text().splitlines()} <= {"info", "warning"}
