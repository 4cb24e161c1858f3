"""The time from a server's command to its first answer, and its memory then, beside one import of transformers."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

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


def first_answer(command, environment, port, model=MODEL, log=None):
    """Runs `command --port PORT`, with `environment` added to ours, and ends it again.

    Returns the seconds until its first chat answer, and the PSS in MB of all its processes after that.
    """
    with tempfile.TemporaryFile("a+") as scratch:
        options = {"env": os.environ | environment, "stdout": log or scratch, "stderr": subprocess.STDOUT}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_START_S, trust_env=False) as http:
            started_s = time.monotonic()
            with subprocess.Popen([*command, "--port", str(port)], process_group=0, **options) as server:
                try:
                    while not _answers(http, model):
                        if server.poll() is not None or time.monotonic() - started_s > _START_S:
                            scratch.seek(0)
                            raise RuntimeError(f"the server gave no answer\n{scratch.read()}")
                        time.sleep(_POLL_S)
                    return time.monotonic() - started_s, pss_mb(server.pid)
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
    command = [sys.executable, "-m", "triptych", "up", "--model", MODEL, *flags]
    answer_s, memory_mb = first_answer(command, {}, reserve_port(), log=sys.stderr)
    print(f"import: {import_s:.1f} s")
    print(f"first answer: {answer_s:.1f} s, {answer_s / import_s:.2f} imports")
    print(f"memory: {memory_mb:.0f} MB")


if __name__ == "__main__":
    main()
