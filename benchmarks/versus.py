"""`make bench-vllm`: tuned, colocated vLLM and then Triptych on this host's cores, beside the host's floors."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import compute
import httpx

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.rpc.address import reserve_port
from triptych.bench.plot import draw
from triptych.bench.report import ROWS, read, times_better

_VLLM = Path(__file__).parents[1] / ".venv-vllm"
_WORKLOADS = ("images", "screenshot", "turns", "decode", "mixed", "sweep")
_TILES, _TOKENS, _START_S = 13, 128, 3600


def vllm(dtype):
    """Tuned as its guide for CPUs advises. It needs Debian's libtcmalloc-minimal4."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    environment = {
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{_VLLM}/lib/libiomp5.so",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
    }
    flags = ["--host", "127.0.0.1", "--dtype", dtype, "--max-model-len", "8192", "--max-num-batched-tokens", "8192"]
    flags += ["--block-size", "32", "--limit-mm-per-prompt", '{"image":4}', "--skip-mm-profiling"]
    folder = fetch_checkpoint(KvSettings(model=compute.MODEL), weights=True).folder
    return [_VLLM / "bin/vllm", "serve", folder, "--served-model-name", compute.MODEL, *flags], environment, "/health"


def triptych():
    return [sys.executable, "-m", "triptych", "up", "--model", compute.MODEL], {}, "/ready"


@contextmanager
def serving(command, environment, probe, log):
    url = f"http://127.0.0.1:{(port := reserve_port())}"
    options = {"env": os.environ | environment, "stdout": log, "stderr": log, "process_group": 0}
    with subprocess.Popen([*command, "--port", str(port)], **options) as server:
        try:
            for _ in range(_START_S):
                time.sleep(1)
                assert server.poll() is None, f"the server has ended; see {log.name}"
                with suppress(httpx.TransportError):
                    if httpx.get(url + probe).is_success:
                        break
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def bench(label, server, folder, flags):
    with (folder / f"{label}.log").open("w") as log, serving(*server, log) as url:
        command = [sys.executable, "-m", "triptych", "bench", f"--url={label}={url}", "--seed=1", *flags]
        subprocess.run([*command, "--json", folder / f"{label}.json"], check=True)
    return read(folder / f"{label}.json")[0]


def floors():
    floor_s = compute.measure(rounds=3)
    chat_s, photo_s = floor_s["prefill, 60 tokens"], floor_s["prefill, 874 tokens"]
    return {
        "cold_image_ttft_s": _TILES * floor_s["one tile"] + photo_s,
        "seen_image_ttft_s": photo_s,
        "decode_1_tokens_per_s": _TOKENS / (chat_s + (_TOKENS - 1) * floor_s["decode, 1 stream"]),
        "decode_16_tokens_per_s": 16 * _TOKENS / (16 * chat_s + (_TOKENS - 1) * floor_s["decode, 16 streams"]),
    }


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to `triptych bench`.")
    parser.add_argument("--into", type=Path, default=Path("build/versus"), help="folder for results, logs and the plot")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster without bfloat16 instructions")
    parser.add_argument("--workload", action="append", help=f"default: {', '.join(_WORKLOADS)}")
    options, flags = parser.parse_known_args()
    flags += [f"--workload={name}" for name in options.workload or _WORKLOADS]
    options.into.mkdir(parents=True, exist_ok=True)
    theirs = bench("vLLM", vllm(options.vllm_dtype), options.into, flags)
    ours, limits = bench("Triptych", triptych(), options.into, flags), floors()
    if ours.sweep:
        draw([ours, theirs], options.into / "sweep.png")
    print("| Figure | Triptych | vLLM | Times better | Floor |\n|---|---|---|---|---|")
    for name, (title, template, _) in ROWS.items():
        if name in ours.figures and name in theirs.figures:
            cells = [template.format(result.figures[name]) for result in (ours, theirs)]
            ratio = times_better(name, ours.figures[name], theirs.figures[name])
            floor = template.format(limits[name]) if name in limits else ""
            print("|", " | ".join([title, *cells, f"{ratio:.2f}" if ratio else "", floor]), "|")


if __name__ == "__main__":
    main()
