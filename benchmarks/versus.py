"""`make bench-vllm`: Triptych in bfloat16 and int8 and tuned, colocated vLLM in turn, beside this host's floors."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import compute
from served import TILES
from startup import MODEL, import_seconds, serving, triptych

from common.config.checkpoint import fetch_checkpoint
from common.config.resources import usable_cores
from common.config.settings import KvSettings
from triptych.bench.plot import draw
from triptych.bench.report import ROWS, read, times_better

_VLLM = Path(__file__).parents[1] / ".venv-vllm"
_WORKLOADS = ("images", "screenshot", "turns", "decode", "mixed", "sweep")
_TOKENS = 128
_START_ROWS = {
    "first_answer_s": ("From the command to an answer", "{:.1f} s"),
    "memory_mb": ("Memory then", "{:,.0f} MB"),
}


def vllm(dtype, folder=None, name=MODEL):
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
    folder = folder or fetch_checkpoint(KvSettings(model=MODEL), weights=True).folder
    return [_VLLM / "bin/vllm", "serve", folder, "--served-model-name", name, *flags], environment


def llama_cpp(program, gguf):
    """Only its decoding is measured, so it gets no tower."""
    flags = ["--alias", MODEL, "--threads", str(usable_cores()), "--parallel", "16", "--ctx-size", "8192"]
    return [program, "--model", gguf, "--host", "127.0.0.1", *flags], {}


def bench(label, command, environment, folder, flags):
    """A first start fills the server's caches on disk."""
    with (folder / f"{label}.log").open("w") as log:
        with serving(command, environment, log):
            pass
        with serving(command, environment, log) as server:
            client = [sys.executable, "-m", "triptych", "bench", f"--url={label}={server.url}", "--seed=1", *flags]
            subprocess.run([*client, "--json", folder / f"{label}.json"], check=True)
    (result,) = read(folder / f"{label}.json")
    result.figures |= {name: getattr(server, name) for name in _START_ROWS}
    return result


def print_table(results, limits):
    ours, _, theirs, *_ = results
    titles = ["Figure", *(result.label for result in results), "Floor", "Times better than vLLM"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name, (title, template, *_) in (ROWS | _START_ROWS).items():
        if name in ours.figures:
            columns = [*(result.figures for result in results), limits]
            cells = [template.format(figures[name]) if name in figures else "" for figures in columns]
            pair = ours.figures[name], theirs.figures.get(name)
            ratio = times_better(name, *pair) if name in ROWS else pair[1] / pair[0]
            print("|", " | ".join([title, *cells, f"{ratio:.2f}" if ratio else ""]), "|")


def floors():
    floor_s = compute.measure(rounds=3)
    chat_s, photo_s = floor_s["prefill, 60 tokens"], floor_s["prefill, 874 tokens"]
    return {
        "cold_image_ttft_s": TILES * floor_s["one tile"] + photo_s,
        "seen_image_ttft_s": photo_s,
        "decode_1_tokens_per_s": _TOKENS / (chat_s + (_TOKENS - 1) * floor_s["decode, 1 stream"]),
        "decode_16_tokens_per_s": 16 * _TOKENS / (16 * chat_s + (_TOKENS - 1) * floor_s["decode, 16 streams"]),
    }


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to `triptych bench`.")
    parser.add_argument("--into", type=Path, default=Path("build/versus"), help="folder for results, logs and the plot")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster without bfloat16 instructions")
    parser.add_argument("--workload", action="append", help=f"default: {', '.join(_WORKLOADS)}")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, built for this host")
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="a conversion of the model for it")
    options, flags = parser.parse_known_args()
    workloads = [*flags, *(f"--workload={name}" for name in options.workload or _WORKLOADS)]
    options.into.mkdir(parents=True, exist_ok=True)
    servers = {
        "Triptych": (triptych(), {}),
        "Triptych int8": (triptych("--quantization", "int8"), {}),
        "vLLM": vllm(options.vllm_dtype),
    }
    results = [bench(label, *server, options.into, workloads) for label, server in servers.items()]
    if results[0].sweep:
        draw(results, options.into / "sweep.png")
    for gguf in options.gguf:
        result = bench(
            f"llama.cpp {gguf.stem}", *llama_cpp(options.llama_server, gguf), options.into, ["--workload=decode"]
        )
        result.figures = {name: value for name, value in result.figures.items() if name not in _START_ROWS}
        results.append(result)
    print_table(results, floors() | {"first_answer_s": import_seconds()})


if __name__ == "__main__":
    main()
