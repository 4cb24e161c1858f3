"""`triptych serve`, with the flags that somebody brings from vLLM."""

import json
import os
import socket
import ssl
import subprocess

import httpx
import pytest

from common.release import release
from support.cluster import Cluster, eventually
from support.media import image_part, picture, saved, user
from support.telemetry import Scrape
from support.terminal import run

pytestmark = pytest.mark.slow

ORIGIN = "https://app.example"
TEMPLATE = (
    "{% for message in messages %}[own]{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}\r\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    made = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    subprocess.run(
        ["openssl", "req", "-x509", *made, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True
    )
    (folder / "template.jinja").write_bytes(TEMPLATE.encode("utf-8-sig"))
    for name in ("media/a b.png", "media-private/b.png"):
        (folder / name).parent.mkdir()
        (folder / name).write_bytes(saved(picture(1)))
    (folder / "media/out.png").symlink_to(folder / "media-private/b.png")
    (folder / "media/out").symlink_to(folder / "media-private")
    (folder / "media/in.png").symlink_to("a b.png")
    os.mkfifo(folder / "media/pipe.png")
    return folder


@pytest.fixture(scope="module")
def served(tiny_vlm, folder):
    with Cluster(None) as cluster:
        flags = ["--served-model-name", "eyes", "--max-model-len", "1K", "--chat-template", folder / "template.jinja"]
        flags += ["--ssl-certfile", folder / "cert.pem", "--ssl-keyfile", folder / "key.pem", "--api-key", "key"]
        flags += ["--allowed-origins", json.dumps([f"{ORIGIN}:443/"]), "--allowed-local-media-path", folder / "media"]
        flags += ["--max-num-seqs", 4, "--dtype", "float", "--enable-auto-tool-choice", "--device", "cpu"]
        cluster.start("serve", tiny_vlm, "--port", cluster.port, *flags, forked=False)
        eventually(lambda: "is serving" in cluster.log() or cluster.processes[0].poll() is not None, 200)
        cluster.model, cluster.url = "eyes", f"https://127.0.0.1:{cluster.port}"
        assert f"is serving eyes at {cluster.url}/v1" in cluster.log()
        trust = ssl.create_default_context(cafile=folder / "cert.pem")
        cluster.http = httpx.Client(
            base_url=cluster.url, headers={"Authorization": "Bearer key"}, verify=trust, timeout=200
        )
        yield cluster


def test_the_model_has_its_name_its_context_and_its_template(served):
    (card,) = served.http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"], served.chat(user("Hi"))["model"]) == ("eyes", 1024, "eyes")
    assert "maximum context length is 1024" in served.post(user("Hi"), 1024).text
    tokens = served.http.post("/tokenize", json={"messages": user("Hi")}).json()["tokens"]
    assert served.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "[own]Hi"


def test_the_release_shows_everywhere_and_no_progress_bar_is_in_the_log(served, folder):
    fleet = served.http.get("/v1/fleet").json()
    assert {
        fleet["version"],
        served.http.get("/version").json()["version"],
        *(n["version"] for n in fleet["nodes"]),
    } == {release()}
    assert Scrape(served.http.get("/metrics")).total("build_info", version=release()) == 4
    assert run(served, "status", "--api-key", "key", env={"SSL_CERT_FILE": str(folder / "cert.pem")}).exit_code == 0
    assert not any(mark in served.log() for mark in ("it/s", "━", "\x1b"))


def test_only_the_named_origin_may_call_it_and_needs_no_key_to_ask(served):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return served.http.options("/v1/chat/completions", headers={"Origin": origin, "Authorization": "", **asked})

    assert preflight(ORIGIN).is_success and preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("https://app.example.org").headers
    refused = served.http.get("/v1/models", headers={"Origin": ORIGIN, "Authorization": ""})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_a_client_without_tls_or_one_that_stalls_harms_no_other(served):
    with socket.create_connection(("127.0.0.1", served.port)), pytest.raises(httpx.TransportError):
        assert served.chat(user("Hi"))["choices"]
        httpx.get(f"http://127.0.0.1:{served.port}/health", trust_env=False)
    assert served.chat(user("Hi"))["choices"] and "Traceback" not in served.log()


@pytest.mark.parametrize("name", ["a%20b.png", "in.png", "../media/in.png"])
def test_a_file_in_the_folder_is_read(served, folder, name):
    assert served.tokens(user(image_part(f"file://{folder}/media/{name}"))) == served.tokens(user(picture(1)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "outside") for name in ("../media-private/b.png", "%2e%2e/media-private/b.png", "../nothing.png")),
        *((name, "outside") for name in ("out.png", "out/b.png")),
        ("nothing.png", "No such file"),
        ("pipe.png", "regular file"),
        ("", "regular file"),
        ("a%00.png", "null"),
    ],
)
def test_there_is_no_way_out_of_the_folder(served, folder, name, cause):
    refused = served.post(user(image_part(f"file://{folder}/media/{name}")))
    assert refused.status_code == 400 and cause in refused.json()["error"]["message"]
