"""The pods of the overlay `cpu-pool`, run as processes."""

import json
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from k8s.pods import MODELS, SECRET, Namespace, tiny_models
from k8s.tools import TOOLS, components_for, of_kind, render, running
from support.cluster import eventually
from support.hosts import network
from support.media import picture, user

pytestmark = pytest.mark.k8s


def test_identical_pods_serve_every_stage_and_the_scaler_reads_how_many_are_needed(tiny_vlm, reference, tmp_path):
    objects = render("cpu-pool", components_for("cpu-pool"))
    (tmp_path / "namespace").mkdir()
    with network("client", "router", "first", "second") as hosts, ExitStack() as stack:
        namespace = Namespace(
            objects, tmp_path / "namespace", tiny_models(objects, tiny_vlm, tmp_path / "models"), stack
        )
        pods = [
            namespace.start(role, hosts[name])
            for role, name in (("router",) * 2, ("device", "first"), ("device", "second"))
        ]
        stack.enter_context(hosts["client"].entered())
        eventually(lambda: all(pod.passes("startup") and pod.passes("readiness") for pod in pods), timeout_s=280)
        headers = {"Authorization": f"Bearer {SECRET['api-key']}"}
        router = httpx.Client(base_url=pods[0].url("http"), headers=headers, timeout=200, trust_env=False)
        eventually(lambda: [each["layout"] for each in router.get("/v1/fleet").json()["layouts"]] == ["2EPD"])
        body = {"model": f"{MODELS}/vlm", "messages": user(picture(1)), "max_tokens": 16, "temperature": 0}
        answer = router.post("/v1/chat/completions", json=body | {"return_token_ids": True}).raise_for_status()
        reference.check(answer.json(), body["messages"], 16)

        ports = [each["port"] for each in of_kind(objects, "PodMonitor")["triptych"]["spec"]["podMetricsEndpoints"]]
        urls = [pod.url(port).removeprefix("http://") for pod in pods for port in ports if port in pod.ports]
        targets = [{"targets": urls, "labels": {"namespace": "triptych"}}]
        job = {"job_name": "triptych", "scrape_interval": "1s", "static_configs": targets}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        command = [
            TOOLS / "prometheus",
            f"--config.file={tmp_path}/config.yaml",
            f"--storage.tsdb.path={tmp_path}/data",
        ]
        stack.enter_context(running(command, tmp_path / "log"))

        def values(query):
            with suppress(httpx.HTTPError):
                reply = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": query}, trust_env=False)
                return [float(each["value"][1]) for each in reply.raise_for_status().json()["data"]["result"]]

        eventually(lambda: values("count(triptych_running)") == [4] and values("count(triptych_ready)") == [1])
        (trigger,) = of_kind(objects, "ScaledObject")["triptych-device"]["spec"]["triggers"]
        (needed,) = values(trigger["metadata"]["query"])
        assert needed >= 1

        for pod in pods:
            pod.terminate()
        assert [pod.process.wait(30) for pod in pods] == [0] * 3
        for pod in pods:
            assert {json.loads(line)["level"] for line in pod.log.read_text().splitlines()} <= {"info", "warning"}
