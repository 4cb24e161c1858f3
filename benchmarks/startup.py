"""The time from a server's command to its first answer, and its memory then, beside one import of transformers."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import psutil

from common.rpc.address import reserve_port

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_IMPORT = "import os; from transformers import AutoProcessor, Idefics3ForConditionalGeneration; os._exit(0)"
_POLL_S, _START_S, _STOP_S = 0.05, 3600, 60


def import_seconds():
    """Of a new process that imports transformers' model and processor classes."""
    started_s = time.monotonic()
    subprocess.run([sys.executable, "-c", _IMPORT], check=True)
    return time.monotonic() - started_s


class Started(NamedTuple):
    url: str
    first_answer_s: float
    memory_mb: float
    """The PSS of all its processes after that answer."""


def triptych(*flags):
    return [sys.executable, "-m", "triptych", "up", "--model", MODEL, *flags]


@contextmanager
def serving(command, environment=None, log=None, model=MODEL):
    """Runs `command --port PORT`, with `environment` added to ours."""
    url = f"http://127.0.0.1:{(port := reserve_port())}"
    with tempfile.TemporaryFile("a+") as scratch, httpx.Client(base_url=url, timeout=_START_S, trust_env=False) as http:
        options = {"env": os.environ | (environment or {}), "stdout": log or scratch, "stderr": subprocess.STDOUT}
        started_s = time.monotonic()
        with subprocess.Popen([*command, "--port", str(port)], process_group=0, **options) as server:
            try:
                while not _answers(http, model):
                    if server.poll() is not None or time.monotonic() - started_s > _START_S:
                        scratch.seek(0)
                        raise RuntimeError(f"the server gave no answer\n{scratch.read()}")
                    time.sleep(_POLL_S)
                yield Started(url, time.monotonic() - started_s, pss_mb(server.pid))
            finally:
                _stop(server)


def pss_mb(pid):
    """Of a process and its descendants. A page that several processes map is divided among them."""
    total = 0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def _answers(http, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
    try:
        response = http.post("/v1/chat/completions", json=body)
    except httpx.TransportError:
        return False
    return response.status_code != 503 and response.raise_for_status().is_success


def _family(pid):
    with suppress(psutil.NoSuchProcess):
        return [(root := psutil.Process(pid)), *root.children(recursive=True)]
    return []


def _stop(server):
    family = _family(server.pid)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGINT)
    for process in psutil.wait_procs(family, timeout=_STOP_S)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main():
    _, flags = argparse.ArgumentParser(description=f"{__doc__} Flags go to `triptych up`.").parse_known_args()
    import_s = import_seconds()
    with serving(triptych(*flags), log=sys.stderr) as started:
        print(f"import: {import_s:.1f} s")
        print(f"first answer: {started.first_answer_s:.1f} s, {started.first_answer_s / import_s:.2f} imports")
        print(f"memory: {started.memory_mb:.0f} MB")


if __name__ == "__main__":
    main()
