"""Loading, replacing and unloading models while a cluster serves."""

import asyncio
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from common.rpc.address import reserve_port
from support import tiny
from support.cluster import ALWAYS_HAND_OFF, Cluster, eventually, frozen, is_gone, triptych
from support.media import picture, user
from triptych.client import Client, TriptychError

HELLO = user("Hello")
CONFIG = """
device = "cpu"
dtype = "float32"
threads = 1
kv-cache-size = "8MiB"
embedding-cache-size = "8MiB"
admin-key = "admin"

[models.poet]
load = {preload}
default = "v1"
revisions.v1.source = "{folder}/v1"
revisions.v2.source = "{folder}/v2"
revisions.huge = {{source = "{folder}/v1", kv-cache-size = "100TiB"}}
revisions.broken.source = "{folder}/broken"
revisions.typo = {{source = "{folder}/v1", quantization = "int9"}}
revisions.missing.source = "{folder}/missing"

[models.eyes.revisions.v1]
source = "{vlm}"
"""


@pytest.fixture(scope="module")
def configure(tmp_path_factory, tiny_vlm):
    folder = tmp_path_factory.mktemp("registry")
    for name in ("v1", "v2", "broken"):
        tiny.save_reciter(folder / name, ["I am ", name])
    os.truncate(folder / "broken/model.safetensors", 1000)

    def configure(preload):
        (path := folder / f"{preload}.toml").write_text(CONFIG.format(folder=folder, vlm=tiny_vlm, preload=preload))
        return path

    return configure


def call(cluster, verb, *arguments, **options):
    async def connected():
        async with Client(cluster.url, "admin") as client:
            return await getattr(client, verb)(*arguments, **options)

    return asyncio.run(connected())


async def load_beside_one_who_gives_up(cluster, name):
    async with Client(cluster.url, "admin") as client:
        theirs, ours = asyncio.Queue(), asyncio.Queue()
        quitter = asyncio.create_task(client.load_model(name, on_progress=theirs.put_nowait))
        while "waiting for" not in (await theirs.get()).message:
            pass
        loading = asyncio.create_task(client.load_model(name, on_progress=ours.put_nowait))
        first = await ours.get()
        quitter.cancel()
        await loading
        return [first, *(ours.get_nowait() for _ in range(ours.qsize()))]


def models(cluster, *arguments):
    command = triptych("models", *arguments, "--url", cluster.url, "--api-key", "admin")
    return subprocess.run(command, capture_output=True, text=True)


def says(cluster, model="poet"):
    return cluster.chat(HELLO, model=model)["choices"][0]["message"]["content"]


def processes(cluster, revision):
    return [psutil.Process(n["pid"]) for n in cluster.nodes() if revision in [m["revision"] for m in n["models"]]]


@pytest.mark.slow
def test_a_cluster_that_starts_from_its_registry_changes_revision_without_failing_a_request(configure):
    with Cluster(None, api_key="admin") as cluster, ThreadPoolExecutor(3) as pool:
        cluster.up("--config", path := configure("true"), forked=True)
        old, is_over = processes(cluster, "v1"), threading.Event()

        def keep_asking():
            answers = [says(cluster)]
            while not is_over.wait(0.05):
                answers.append(says(cluster))
            return answers

        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            loaded = models(cluster, "load", "poet@v2")
            assert (loaded.returncode, loaded.stdout) == (0, "loaded poet@v2\n") and "waiting for" in loaded.stderr
            for process in processes(cluster, "v2"):
                assert any("fork-server" in sibling.cmdline() for sibling in process.parent().children())
            assert "fork server" not in cluster.log()
            assert (says(cluster), says(cluster, "poet@v1")) == ("I am v2", "I am v1")
            assert [model.id for model in cluster.openai.models.list()] == ["poet", "poet@v1"]
            call(cluster, "load_model", "poet", "v1")
            assert says(cluster) == "I am v1"
            assert models(cluster, "unload", "poet@v1").returncode == 0
        finally:
            is_over.set()
        assert {answer for asker in askers for answer in asker.result()} == {"I am v1", "I am v2"}
        assert len(old) == 2 and all(map(is_gone, old))
        assert cluster.post(HELLO, model="poet@v1").status_code == 404
        rows = [line.split(None, 2) for line in map(str.strip, models(cluster, "list").stdout.splitlines())]
        assert ["poet", "v1", "not loaded"] in rows and ["poet", "v2", "serving (current)"] in rows
        refused = models(cluster, "load", "poet@v9")
        assert refused.returncode == 1 and "not in the registry" in refused.stderr
        path.write_text(path.read_text().replace('/v2"', '/v1"'))
        assert "name a new revision" in models(cluster, "load", "poet@v2").stderr
        path.write_text(path.read_text() + "sorce = 1")
        listed = models(cluster, "list")
        assert listed.returncode == 1 and "sorce" in listed.stderr and "serving" in listed.stdout
        call(cluster, "load_model", "poet", "v2")
        everyone = psutil.Process(cluster.processes[0].pid).children(recursive=True)
    eventually(lambda: all(map(is_gone, everyone)))


def test_a_load_that_fails_leaves_the_fleet_as_it_was(configure, tiny_vlm):
    flags = ["--config", configure("false")]
    with Cluster(tiny_vlm, api_key="admin") as cluster:
        cluster.start_roles([("prefill", *flags), ("decode", *flags)], *flags, "--node-wait-s", 1)
        before, ids = cluster.tokens(HELLO), [node["id"] for node in cluster.nodes()]
        causes = {"missing": "missing", "huge": "does not fit", "broken": "safetensors", "typo": "has only int8"}
        for revision, cause in causes.items():
            with pytest.raises(TriptychError, match=cause):
                call(cluster, "load_model", "poet", revision)
            assert [node["id"] for node in cluster.nodes()] == ids and cluster.tokens(HELLO) == before
        assert [model.state for model in call(cluster, "describe_fleet").models] == ["serving", *["failed"] * 3]
        for revision in ("huge", "broken", "typo"):
            call(cluster, "unload_model", "poet", revision)
        assert [model.state for model in call(cluster, "describe_fleet").models] == ["serving"]
        short = f"{cluster.model}@{cluster.node('decode')['models'][0]['revision'][:12]}"
        assert cluster.tokens(HELLO, model=short) == before
        with pytest.raises(TriptychError, match="no encode node"):
            call(cluster, "load_model", "eyes")
        assert [model.id for model in cluster.openai.models.list()] == [cluster.model]
        assert not [child for node in cluster.nodes() for child in psutil.Process(node["pid"]).children()]
        os.kill(cluster.node("decode")["pid"], signal.SIGKILL)
        eventually(lambda: not cluster.nodes("decode"))
        with pytest.raises(TriptychError, match="cannot answer: no decode node"):
            call(cluster, "load_model", cluster.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.exhaustive])], indirect=True
)
def test_routers_and_restarted_nodes_agree_and_an_unload_drains(configure, tiny_vlm, reference, engine):
    flags, ports = ["--config", configure("false")], {role: reserve_port() for role in ("encode", "prefill", "decode")}
    addresses, photo = [f"127.0.0.1:{port}" for port in ports.values()], user(picture(50))
    with Cluster(tiny_vlm, api_key="admin", engine=engine) as first, ExitStack() as stack:
        for role, port in ports.items():
            first.start(role, "--port", port, *flags)
        first.start_router(addresses, *flags, "--node-wait-s", 200)
        progress = asyncio.run(load_beside_one_who_gives_up(first, "eyes"))
        assert progress[0].done < progress[-1].done == progress[-1].total == 4
        second = stack.enter_context(Cluster(tiny_vlm, api_key="admin"))  # not earlier: its port is kept for a minute
        second.start_router(addresses, *flags, *ALWAYS_HAND_OFF, "--node-wait-s", 200)
        for model in ("eyes", first.model):
            reference.check(second.chat(photo, model=model), photo, 16)

        (decode,) = (node for node in first.nodes("decode") if not node["host"])
        with ThreadPoolExecutor(2) as pool:
            with frozen(decode):
                draining = pool.submit(second.chat, photo)
                eventually(lambda: any(node["running"] for node in first.nodes("prefill")))
                unloading = pool.submit(call, first, "unload_model", first.model)
                eventually(lambda: len(second.openai.models.list().data) == 1)
                assert not unloading.done()
            reference.check(draining.result(), photo, 16)
            unloading.result()
        eventually(lambda: [node["state"] for node in first.nodes() if not node["host"]] == ["empty"] * 3)
        assert not any("libtorch" in region.path for region in psutil.Process(decode["pid"]).memory_maps())

        os.kill(decode["pid"], signal.SIGKILL)
        eventually(lambda: not first.nodes("decode"))
        first.start("decode", "--port", ports["decode"], *flags)
        reference.check(first.chat(photo, model="eyes"), photo, 16)
        eventually(lambda: [m["name"] for node in first.nodes("decode") for m in node["models"]] == ["eyes"])
