"""Two `triptych device`s, each on a core of its own, as their operator meets them."""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from PIL import Image

from common.rpc.address import reserve_port
from support.cluster import Cluster, eventually, triptych
from support.media import picture, user
from support.terminal import run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")]

ADMIN = {"Authorization": "Bearer admin"}
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def devices(tiny_vlm):
    with Cluster(tiny_vlm, api_key="user") as cluster:
        addresses = []
        for core in sorted(os.sched_getaffinity(0))[:2]:
            ports = reserve_port(), reserve_port()
            flags = ["--port", ports[0], "--encode-port", ports[1], "--dtype", "float32", "--device", "cpu"]
            pin = partial(os.sched_setaffinity, 0, [core])
            cluster.start("device", *flags, "--kv-cache-size", "16MiB", forked=False, preexec_fn=pin)
            addresses += [f"127.0.0.1:{port}" for port in ports]
        cluster.start_router(addresses, "--api-key", "user", "--admin-key", "admin")
        yield cluster


@pytest.fixture
def cluster(devices):
    yield devices
    for worker in devices.nodes("worker"):
        set_duty(devices, worker, "auto")
    devices.settle()


def set_duty(cluster, node, duty):
    return cluster.http.post(f"/v1/fleet/nodes/{node['id']}", json={"duty": duty}, headers=ADMIN)


def layout(cluster):
    (only,) = cluster.http.get("/v1/fleet").json()["layouts"]
    return only


def test_a_plan_needs_traffic_and_a_new_fleet_keeps_its_stages_together(cluster):
    assert "no requests in ten minutes" in run(cluster, "plan", "--api-key", "user").output
    assert layout(cluster)["layout"] == "2EPD" and cluster.metric("devices_needed") == 1
    assert {(node["duty"], node["pinned"]) for node in cluster.nodes("worker")} == {("both", False)}


def test_a_pinned_duty_holds_from_the_reply_on(cluster, reference):
    first, second = cluster.nodes("worker")
    for worker, duty in ((first, "prefill"), (second, "decode")):
        assert set_duty(cluster, worker, duty).json().items() >= {"duty": duty, "pinned": True}.items()
    before = cluster.count("worker", "handoffs")
    reference.check(cluster.chat(messages := user(picture(1), "What?")), messages, 16)
    cluster.settle()
    assert cluster.count("worker", "handoffs") == before + 1
    assert "pinned to decode" in run(cluster, "status", "--api-key", "user").output
    set_duty(cluster, first, "decode")
    assert "no node has the duty to prefill" in run(cluster, "status", "--api-key", "user").output
    released = run(cluster, "duty", second["id"], "auto", "--api-key", "admin")
    assert released.output == f"the fleet chooses the duty of {second['id']}\n"


def test_only_an_admin_may_set_only_a_workers_duty(cluster):
    worker, encoder = cluster.nodes("worker")[0], cluster.nodes("encode")[0]
    assert cluster.http.post(f"/v1/fleet/nodes/{worker['id']}", json={"duty": "decode"}).status_code == 403
    tries = ((worker, "encode"), (encoder, "standby"), ({"id": "nobody"}, "both"))
    assert [set_duty(cluster, *each).status_code for each in tries] == [400, 400, 404]
    refused = run(cluster, "duty", "nobody", "both", "--api-key", "admin")
    assert refused.exit_code == 1 and "there is no node 'nobody'" in refused.output
    assert not any(node["pinned"] for node in cluster.nodes())


def test_no_answer_changes_while_duties_do(cluster):
    rng, workers = random.Random(0), cluster.nodes("worker")
    conversations = [user(picture(10 + number), "a " * 50 * number) for number in range(8)]
    expected = [cluster.tokens(each, 60, **SAMPLED) for each in conversations]
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(cluster.tokens, each, 60, **SAMPLED) for each in conversations * 3]
        while not all(answer.done() for answer in answers):
            assert set_duty(
                cluster, rng.choice(workers), rng.choice(["both", "prefill", "decode", "standby"])
            ).is_success
    assert [answer.result() for answer in answers] == expected * 3


def test_a_plan_comes_from_recent_requests_or_from_a_file(cluster, tmp_path):
    cluster.chat(user(picture(30)))
    eventually(
        lambda: any(each["has_media"] for each in cluster.http.get("/v1/fleet/measurements").json()[0]["traffic"])
    )
    lax = ["--api-key", "user", "--target-ttft-s", 100, "--target-media-ttft-s", 100, "--target-gap-s", 10]
    words = run(cluster, "plan", *lax, "--rate", 0.001, "--plot", tmp_path / "plan.png").output
    assert words.startswith("0.001 requests/s need 1 device, as 1EPD. Separating the stages is not worth it.")
    assert "E+P+D" in words and "It assumes" in words and Image.open(tmp_path / "plan.png").width > 500
    assert "One token takes" in run(cluster, "plan", "--api-key", "user", "--target-gap-s", 1e-6).output
    lines = [{"timestamp": 500 * n, "input_length": 1024, "output_length": 9, "hash_ids": [0, n + 1]} for n in range(4)]
    lines.append({"timestamp": 2000, "input_length": 10, "output_length": 9, "images": 2})
    (path := tmp_path / "traffic.jsonl").write_text("\n".join(map(json.dumps, lines)))
    small, large = (
        json.loads(run(cluster, "plan", *lax, "--traffic", path, "--json", *rate).stdout)
        for rate in ([], ["--rate", 5000])
    )
    text, (photos,) = ([each for each in small["traffic"] if each["has_media"] is kind] for kind in (False, True))
    assert small["rate"] == pytest.approx(2) and sum(
        each["rate"] * each["new_tokens"] for each in text
    ) == pytest.approx(1024)
    assert photos["pieces"] % 2 == 0 and photos["rows"] == photos["prompt_tokens"] - 10 > 0
    assert large["layouts"][0]["needed"]["devices"] > small["layouts"][0]["needed"]["devices"]
    replayed = tmp_path / "replayed.json"
    command = triptych("bench", "--url", cluster.url, "--api-key", "user", "--traffic", path, "--json", replayed)
    subprocess.run([*command, "--chat-ttft-s=0.001", "--photo-ttft-s=1000", "--gap-s=1000"], check=True)
    figures = json.loads(replayed.read_text())[0]["figures"]
    assert [figures[f"replay_{name}"] for name in ("sent", "failed", "on_target", "media_on_target")] == [5, 0, 0.2, 1]


def test_a_plan_keeps_the_tail_of_a_file_and_says_what_it_cannot_know(cluster, tmp_path):
    def plan(*lines):
        (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"output_length": 9} | each) for each in lines))
        return run(cluster, "plan", "--api-key", "user", "--traffic", path, "--rate", 0.01, "--json")

    mixed = json.loads(plan(*[{"input_length": 520}] * 7, *[{"input_length": 2000}] * 3).stdout)
    assert [each["new_tokens"] for each in mixed["traffic"]] == pytest.approx([520, 2000])
    assert "1 of the 2 requests exceed" in plan({"input_length": 9}, {"input_length": 99_999}).output
    lengths_s = [1] * 4 + [1.2, 3.8] + [4] * 9
    videos = json.loads(plan(*({"input_length": 9, "video_s": each} for each in lengths_s)).stdout)["traffic"]
    assert sum(each["rate"] for each in videos if each["rows"] > 2 * videos[0]["rows"]) == pytest.approx(0.01 * 10 / 15)


def test_a_longer_video_counts_as_more_work_and_the_benchmark_sends_videos(cluster, tmp_path):
    def rows(video_s):
        (path := tmp_path / "a.jsonl").write_text(
            json.dumps({"input_length": 9, "output_length": 9, "video_s": video_s})
        )
        plan = run(cluster, "plan", "--api-key", "user", "--traffic", path, "--rate", 1, "--json")
        (videos,) = json.loads(plan.stdout)["traffic"]
        return videos["rows"]

    assert 0 < rows(1) < rows(4)
    command = triptych("bench", "--url", cluster.url, "--api-key", "user", "--workload", "video")
    subprocess.run([*command, "--json", tmp_path / "video.json"], check=True)
    figures = json.loads((tmp_path / "video.json").read_text())[0]["figures"]
    assert figures["video_prompt_tokens"] > rows(4) and figures["cold_video_ttft_s"] > 0


def test_a_device_restarts_its_nodes_and_drains_them_when_it_is_told_to_end(cluster):
    lost, children = cluster.nodes("encode")[0], psutil.Process(cluster.processes[0].pid).children(recursive=True)
    psutil.Process(lost["pid"]).kill()
    eventually(lambda: [node["state"] for node in cluster.nodes() if node["id"] != lost["id"]] == ["ready"] * 4)
    cluster.processes[0].terminate()
    assert cluster.processes[0].wait(30) == 0 and "draining" in cluster.log()
    eventually(lambda: len(cluster.nodes()) == 2 and not any(child.is_running() for child in children))
    assert cluster.chat(user(picture(40)))["choices"]
    eventually(lambda: layout(cluster)["layout"] == "1EPD")  # at the balancer's next turn, if the stages were apart
