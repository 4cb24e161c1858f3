"""Runs every GPU test and benchmark in under ten minutes, and writes one report. It needs no network and no install.

A stage that fails or overruns is reported, and the next one runs. Time that a stage leaves goes to those after it.
Unknown flags go to the benchmark's `triptych up`.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
_OTHER_PACKAGES = "triton", "nixl", "vllm", "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "scikit-image"
_DEVICE = """
import shutil, subprocess, torch
if shutil.which("nvidia-smi"):
    fields = "name,driver_version,memory.total,memory.used,compute_mode"
    subprocess.run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"])
print("torch's CUDA:", torch.version.cuda, "- cuDNN:", torch.backends.cudnn.version(), "- nvcc:", shutil.which("nvcc"))
print(*map(torch.cuda.get_device_properties, range(torch.cuda.device_count())), sep="\\n")
"""
_KEPT_CHARACTERS = 60_000
_STOP_S = 3


@dataclass(frozen=True)
class Stage:
    name: str
    share: int
    """Of the time limit, in percent."""
    arguments: list[str]


def stages(is_tiny, flags):
    def tests(folder):
        """Only the files that have such tests, since the others import packages that they do not need."""
        files = [
            path for path in sorted((ROOT / folder).glob("*.py")) if re.search("ON_GPU|mark.gpu", path.read_text())
        ]
        return ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors", *map(str, files)]

    tiny, device = (["--tiny"], "cpu") if is_tiny else ([], "cuda:0")
    return [
        Stage("Device", 3, ["-c", _DEVICE if is_tiny else f"{_DEVICE}torch.zeros(1, device='cuda')"]),
        Stage("Unit tests", 20, tests("tests/unit")),
        Stage("Serving, beside transformers", 28, ["benchmarks/gpu.py", *tiny, *flags]),
        Stage("Cluster tests", 34, tests("tests/cluster")),
        Stage("Hand-off bandwidth", 7, ["benchmarks/handoff.py", "--device", device, "--rounds", "1"]),
        Stage("The host's share of a step", 8, ["benchmarks/host_share.py"]),
    ]


def run(stage, limit_s):
    """Its outcome and its output."""
    paths = [ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command, environment = [sys.executable, *stage.arguments], os.environ | variables
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            outcome = "failed" if process.wait(max(limit_s, 0)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "overran"
            stop([process, *process.children(recursive=True)])
        log.seek(0)
        output = log.read().strip()
    if len(output) > 2 * _KEPT_CHARACTERS:
        output = f"{output[:_KEPT_CHARACTERS]}\n[cut]\n{output[-_KEPT_CHARACTERS:]}"
    return outcome, output


def stop(processes):
    """Or a cluster would keep the GPU's memory from the next stage."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _STOP_S)


def versions():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    found = []
    for name in (*(re.match(r"[\w-]+", each)[0] for each in required), *_OTHER_PACKAGES):
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            found.append(f"**no {name}**")
    return f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores.\n\n{', '.join(found)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="the file to write")
    parser.add_argument("--time-limit-s", type=float, default=560, help="for all stages together")
    parser.add_argument("--tiny", action="store_true", help="try this script on a CPU, where the GPU's tests skip")
    options, flags = parser.parse_known_args()
    title = "Trial on a CPU" if options.tiny else "GPU check"
    head = [
        f"# {title}, {time.strftime('%Y-%m-%d %H:%M')}",
        "",
        versions(),
        "",
        "| Stage | Outcome | Time |",
        "|---|---|---|",
    ]
    sections, outcomes, deadline_s = [], set(), time.monotonic()
    options.report.write_text("\n".join(head))
    for stage in stages(options.tiny, flags):
        started_s, deadline_s = time.monotonic(), deadline_s + options.time_limit_s * stage.share / 100
        outcome, output = run(stage, deadline_s - started_s)
        outcomes.add(outcome)
        counts = re.findall(r"^=+ (\d+ \w+.*) in [\d.]+s", output, re.MULTILINE)  # pytest's last line
        head.append(f"| {stage.name} | {': '.join([outcome, *counts[-1:]])} | {time.monotonic() - started_s:.0f} s |")
        sections += ["", f"## {stage.name}", "", "```", output, "```"]
        options.report.write_text("\n".join([*head, *sections, ""]))  # at once, since we may be stopped
        print(head[-1], flush=True)
    print(f"The report is in {options.report}")
    return 0 if outcomes == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
