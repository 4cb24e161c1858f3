"""`triptych bench` against a real server."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from support.cluster import Cluster, eventually, triptych

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tiny_vlm):
    with Cluster(tiny_vlm, api_key="secret") as cluster:
        cluster.start_roles([(role, "--device", "cpu") for role in ("encode", "prefill", "decode")], "--api-key=secret")
        yield cluster


def bench(cluster, *flags):
    command = triptych("bench", "--url", f"new={cluster.url}", "--api-key", "secret", *flags)
    return subprocess.run(command, capture_output=True, text=True)


def test_it_measures_and_compares_with_an_earlier_run(cluster, tmp_path):
    earlier, output = tmp_path / "earlier.json", tmp_path / "new.json"
    earlier.write_text(json.dumps([{"label": "old", "model": "", "seed": 0, "figures": {"decode_1_tokens_per_s": 1}}]))
    workloads = [f"--workload={name}" for name in ("decode", "screenshot", "turns")]
    run = bench(cluster, *workloads, "--json", output, "--compare", earlier)
    assert run.returncode == 0, run.stderr
    (result,) = json.loads(output.read_text())
    assert f"1.0 tok/s ({result['figures']['decode_1_tokens_per_s']:.2f}x)" in run.stdout
    assert "Changed screenshot" in run.stdout and "Later turn" in run.stdout
    assert "the models differ" in run.stderr and "the seeds differ" in run.stderr


@pytest.mark.parametrize(("chat_ttft_s", "good"), [(1000, [2, 4]), (0.001, [1, 1])])
def test_a_sweep_counts_the_requests_within_its_targets_and_is_drawn(cluster, tmp_path, chat_ttft_s, good):
    plan = ["--rate", 4, "--rate", 2, "--rate-duration-s", 1, "--photo-share", 0.25]
    targets = ["--chat-ttft-s", chat_ttft_s, "--photo-ttft-s", 1000, "--gap-s", 1000]
    output, plot = tmp_path / "new.json", tmp_path / "plot.png"
    run = bench(cluster, "--workload", "sweep", *plan, *targets, "--json", output, "--plot", plot)
    assert run.returncode == 0, run.stderr
    (result,) = json.loads(output.read_text())
    assert [(point["sent"], point["good"]) for point in result["sweep"]] == list(zip([2, 4], good, strict=True))
    assert [(point["photos"], point["good_photos"]) for point in result["sweep"]] == [(1, 1)] * 2
    assert result["figures"]["sweep_goodput"] == 4 * (good == [2, 4]) and Image.open(plot).width > 500
    assert ("may sustain more" in run.stdout) == (good == [2, 4])
    again = bench(cluster, "--workload", "sweep", *plan, "--seed", result["seed"], "--compare", output)
    assert "the sweeps differ" in again.stderr and "seeds" not in again.stderr


def test_a_server_that_dies_in_a_sweep_is_an_error_and_earlier_results_are_kept(cluster, tiny_vlm, tmp_path):
    output, flags = tmp_path / "new.json", ["--workload=sweep", "--rate=4", "--rate-duration-s=6", "--photo-share=0"]
    with Cluster(tiny_vlm) as doomed, ThreadPoolExecutor() as pool:
        doomed.start_roles([(role, "--device", "cpu") for role in ("encode", "prefill", "decode")])
        running = pool.submit(bench, cluster, "--url", doomed.url, "--json", output, *flags)
        eventually(lambda: doomed.count("decode", "local_prefills") > 17)  # the warm-up is over
        os.kill(doomed.processes[-1].pid, signal.SIGKILL)
        run = running.result()
    assert run.returncode == 1 and "ConnectError" in run.stderr
    assert [result["label"] for result in json.loads(output.read_text())] == ["new"]


def test_what_cannot_be_done_is_refused_before_the_run(cluster, tmp_path):
    assert "needs the sweep" in bench(cluster, "--workload", "decode", "--plot", tmp_path / "a.png").stderr
    assert "no folder" in bench(cluster, "--plot", tmp_path / "missing" / "a.png").stderr
    assert "need --workload sweep" in bench(cluster, "--workload", "decode", "--rate", 2).stderr
    (tmp_path / "other.json").write_text("{}")
    assert "other.json" in bench(cluster, "--compare", tmp_path / "other.json").stderr.replace("\n", "")
