"""The part of the released surface that takes a cluster. The records are in `surface/`, which explains them."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from support.media import picture, user
from support.terminal import run
from surface.record import FOLDER, add_fields, add_response, add_schema, assert_kept, fact, new_surface

pytestmark = pytest.mark.parametrize("engine", ["torch"], indirect=True)

OPEN_LABELS = ("input", "le", "model", "node", "priority", "revision", "role", "transport")
"""Their values depend on the cluster or its traffic so far, or have a place of their own."""
FIGURES_NOT_SHOWN = ("chat_prompt_tokens", "photo_prompt_tokens")


def test_the_openapi_document(shared_cluster):
    surface, document = new_surface(), shared_cluster.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            surface[route] |= set(operation["responses"])
            for each in operation.get("parameters", ()):
                add_schema(surface, name := f"{route}.{each['name']}", each["schema"], document, "required")
                surface[name] |= {fact("in", each["in"]), *["required"] * each.get("required", False)}
            for side, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                for media, content in body.get("content", {}).items():
                    name = "error" if side[0] in "45" else f"{route} {side} {media.partition('/')[2]}"
                    add_schema(
                        surface, name, content["schema"], document, "required" if side == "request" else "always"
                    )
    assert_kept("openapi.txt", surface)


def test_what_the_document_does_not_describe(shared_cluster):
    cluster, surface = shared_cluster, new_surface()
    for span in cluster.chat(user(picture(9100), "Surface."), 4, ignore_eos=True, return_timeline=True)["timeline"]:
        surface[f"span {span['role']} {span['name']}"] |= set(span["facts"])
    for path in ("/", "/docs", "/openapi.json", "/metrics", "/health", "/ready", "/v1/fleet"):
        add_response(surface, f"GET {path}", cluster.http.get(path))
    for path in ("/health", "/ready"):
        surface[f"GET {path}"].add(fact("status", cluster.http.get(path).json()["status"]))
    cluster.settle()
    add_fields(surface, "GET /v1/fleet", fleet := cluster.http.get("/v1/fleet").json())
    for node in fleet["nodes"]:
        surface[f"node {node['role']}"] |= {fact("state", node["state"]), *node["counters"]}
    assert_kept("routes.txt", surface)


def test_the_native_api(shared_cluster):
    model, unknown = {"name": shared_cluster.model, "revision": None}, {"name": "unknown", "revision": "v1"}
    sampling = {"max_tokens": 4, "temperature": 0, "top_p": 1, "stop": ["never"], "seed": 1}
    chat = {"Chat": [{"role": role, "content": "Hi"} for role in ("System", "User", "Assistant", "User")]}
    fields = {"model": model, "sampling": sampling, "deadline": {"secs": 600, "nanos": 0}}
    requests = {
        "Chat": {"Inference": {"prompt": chat, "stream": True, "priority": "Interactive", **fields}},
        "Text": {"Inference": {"prompt": {"Text": "Hi"}, "stream": False, "priority": "Background", **fields}},
        "DescribeFleet": "DescribeFleet",
        "LoadModel": {"LoadModel": unknown},
        "UnloadModel": {"UnloadModel": unknown},
        "Cancel": {"Cancel": 99},
    }
    surface = new_surface()
    with connect(f"ws://127.0.0.1:{shared_cluster.port}/v1/native", proxy=None) as socket:
        for id_, (name, kind) in enumerate(requests.items()):
            socket.send(json.dumps({"id": id_, "kind": kind}))
            tokens = {"finished": False}
            while not tokens["finished"]:
                reply = json.loads(socket.recv(60))
                tokens = reply["event"].get("Tokens", {"finished": True})
            assert reply["id"] == id_
            surface[name] |= {*reply["event"], fact("error", (tokens.get("error") or {}).get("kind"))}
            add_fields(surface, "Tokens", tokens)
            add_fields(surface, "FleetDescription", dict.fromkeys(reply["event"].get("FleetDescription", ())))
    assert_kept("native.txt", surface)


def test_metrics(shared_cluster):
    shared_cluster.chat(user(picture(9101), "Surface."), 4, ignore_eos=True)  # some series begin with their first use
    shared_cluster.settle()
    surface = new_surface()
    for family in text_string_to_metric_families(shared_cluster.http.get("/metrics").text):
        for sample in family.samples:
            labels = sample.labels
            facts = surface[f"{labels['role']} {family.name}{'_total' * (family.type == 'counter')}"]
            facts |= {fact("type", family.type), *labels}
            facts |= {fact(label, value) for label, value in labels.items() if label not in OPEN_LABELS}
            surface["bounds of histograms"] |= {labels["le"]} if "le" in labels else set()
    assert_kept("metrics.txt", surface)


def test_bench_reads_a_released_result_and_writes_all_its_fields(shared_cluster, tmp_path):
    """The file's figures are made up, so that no two look alike."""
    released, output = FOLDER / "bench.json", tmp_path / "new.json"
    sweep = ["--workload=sweep", "--rate=100", "--rate-duration-s=0.01", "--photo-share=0"]
    ran = run(shared_cluster, "bench", *sweep, "--compare", released, "--json", output, env={"COLUMNS": "300"})
    assert ran.exit_code == 0, ran.output
    (old,), (new,) = json.loads(released.read_text()), json.loads(output.read_text())
    shown = {float(number) / (100 if unit else 1) for number, unit in re.findall(r"(\d+\.?\d*)(%?)", ran.stdout)}
    assert {name for name, value in old["figures"].items() if value not in shown} <= set(FIGURES_NOT_SHOWN)
    assert all(str(old[field]) in ran.output for field in ("label", "model", "seed", "sweep_plan"))
    assert old.keys() <= new.keys() and old["sweep"][0].keys() <= new["sweep"][0].keys()
