"""Runs a `triptych` command in a process that is forked from one with the slow imports done."""

import multiprocessing
import os

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "triptych.cli",
        "router.server",
        *(f"{role}_node.server" for role in ("encode", "prefill", "decode")),
        *(f"common.models.{name}" for name in ("idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "qwen2_audio")),
        "transformers.modeling_utils",
        "transformers.processing_utils",
    ]
)


def _run(arguments, log_path):
    from triptych.cli import app

    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    app(arguments)


class ForkedCommand:
    """With as much of `subprocess.Popen`'s interface as the tests use."""

    def __init__(self, arguments, log_path):
        self._process = _context.Process(target=_run, args=(arguments, log_path))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout_s):
        self._process.join(timeout_s)
        assert self.poll() is not None, "the process did not end"
        return self.poll()
