"""What the shared cluster lacks: a TOML file and metrics ports. Each process runs alone, and holds no model."""

import re
import tomllib
from contextlib import suppress

import httpx
import pytest

from support.cluster import Cluster, eventually, reserve_port
from surface.record import FOLDER, add_response, assert_kept, fact, new_surface

CONFIG = tomllib.loads((FOLDER / "config.toml").read_text())


def get(port, path, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with suppress(httpx.TransportError), httpx.Client(trust_env=False, verify=False, timeout=60) as http:
        return http.get(f"http://127.0.0.1:{port}{path}", headers=headers)


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """Of the router's API, and of each role's metrics."""
    ports = {name: reserve_port() for name in ("api", "router", "encode", "prefill", "decode")}
    config, nowhere = tmp_path_factory.mktemp("surface") / "config.toml", f"127.0.0.1:{reserve_port()}"
    # Without these two keys, the file's own sections are the registry and the keys.
    config.write_text(re.sub(r"(?m)^(registry|keys_file) = .*", "", (FOLDER / "config.toml").read_text()))
    with Cluster(None) as alone:
        router = ["--config", config, "--port", ports["api"], "--node", nowhere, "--otlp-endpoint", f"http://{nowhere}"]
        alone.start("router", "--model=", "--metrics-port", ports["router"], *router)
        for role in ("encode", "prefill", "decode"):
            alone.start(role, "--model=", "--metrics-port", ports[role], "--port", reserve_port())

        def all_answer():
            assert all(process.poll() is None for process in alone.processes), alone.log()
            return all(get(port, "/health") for port in ports.values())

        eventually(all_answer, timeout_s=280)
        yield ports


def test_a_router_opens_the_released_file_with_all_its_models_and_keys(ports):
    for key in (CONFIG["api_key"], CONFIG["admin_key"], *(each["key"] for each in CONFIG["keys"].values())):
        fleet = get(ports["api"], "/v1/fleet", key).raise_for_status().json()
    assert fleet["registry_error"] is None
    assert {each["name"]: (each["revisions"], each["default"]) for each in fleet["registry"]} == {
        "chat": (["v1", "v2"], "v1"),
        "speech": (["tiny", "base"], "base"),
    }


def test_metrics_ports_and_routes_without_a_key(ports):
    surface = new_surface()
    for name, port in ports.items():
        for path in ("/health", "/ready", "/metrics", *(["/", "/v1/models"] if name == "api" else [])):
            add_response(surface, f"{name} {path}", response := get(port, path))
            if response.headers["content-type"] == "application/json":
                surface[f"{name} {path}"] |= {fact("has", field) for field in response.json()}
        surface[f"{name} /health"].add(fact("status", get(port, "/health").json()["status"]))
    assert_kept("ports.txt", surface)
