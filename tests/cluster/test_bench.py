"""`triptych bench` against a real server."""

import json
import subprocess

import pytest
from PIL import Image

from support.cluster import Cluster, triptych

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


def test_a_plot_that_cannot_be_made_is_refused_before_the_run(cluster, tmp_path):
    assert "needs the sweep" in bench(cluster, "--workload", "decode", "--plot", tmp_path / "a.png").stderr
    assert "no folder" in bench(cluster, "--plot", tmp_path / "missing" / "a.png").stderr
