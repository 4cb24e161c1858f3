"""Does the slow imports once, then forks a `triptych` command for each request. `support.forked` runs this file."""

import ctypes
import gc
import json
import os
import resource
import runpy
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path

_INHERITED = set(os.environ)  # from whichever test started this server
_POSIX_SPAWN = os.posix_spawn
_FOR_TORCH = [
    "router.server",
    "triptych.nodes",
    *(f"common.models.{name}" for name in ("idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "qwen2_audio", "general")),
    "common.engine.torch.dry_run",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "smolvlm", "whisper")),
    "transformers.processing_utils",
    *("httpcore", "huggingface_hub._snapshot_download", "numpy.ma", "pydantic.v1"),
]
_FOR_VLLM = [
    "triptych.nodes",
    "vllm.v1.engine.core",
    "vllm.engine.arg_utils",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.attention.backends.cpu_attn",
    *(f"vllm.model_executor.models.{name}" for name in ("smolvlm", "llava", "qwen3_vl_moe", "qwen2_audio")),
]


def preload(engine):
    if engine == "vllm":
        # A node sets this before it imports vLLM, which reads it only then.
        logging_config = Path(import_module("common.engine.vllm").__file__).with_name("logging.json")
        if "VLLM_LOGGING_LEVEL" not in os.environ:
            os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(logging_config))
    for module in ["triptych.cli", *(_FOR_VLLM if engine == "vllm" else _FOR_TORCH)]:
        import_module(module)
    # To load one video processor, transformers imports them all.
    import_module("transformers.models.auto.video_processing_auto").VIDEO_PROCESSOR_MAPPING.values()
    assert "nixl" not in sys.modules, "each node must set up its environment before NIXL is imported"
    if engine == "vllm":
        # vLLM inspects each new architecture in a new interpreter, only to keep CUDA uninitialized.
        sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda inspect: inspect()


def serve(engine):
    """Returns only in a forked process, with what that is to run."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some imports print
    gc.disable()
    preload(engine)
    gc.freeze()  # or each fork's collections would copy these pages
    gc.enable()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif not (reply := os.fork()):
            replies.close()
            return request
        print(json.dumps(reply), file=replies)
    os._exit(0)


def run(arguments, log_path, environment, host_pid):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    for name in _INHERITED - environment.keys():
        os.environ.pop(name, None)
    os.environ |= environment
    if limit := int(environment.get("TEST_DESCRIPTORS", 0)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for kind in ("net", "ipc", "mnt") if host_pid else ():
        assert ctypes.CDLL(None).setns(os.open(f"/proc/{host_pid}/ns/{kind}", os.O_RDONLY), 0) == 0
    if arguments[0].endswith(".py"):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
        return
    if arguments[0] == "up":
        os.posix_spawn = fork_child
    import_module("triptych.cli").app(arguments)


def fork_child(_, command, environment, file_actions, setpgroup):
    """Stands for `posix_spawn` in the launcher, which has no threads then. The child does not exec."""
    if pid := os.fork():
        return pid
    try:
        os.posix_spawn = _POSIX_SPAWN
        os.setpgid(0, setpgroup)
        for _, source, target in file_actions:
            os.dup2(source, target)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.environ.clear()
        os.environ |= environment
        module, *arguments = command[command.index("-m") + 1 :]
        if module == "triptych.preload":
            import_module(module).serve()
        import_module("triptych.cli").app(arguments)
    except BaseException:  # a node or a router ends with `os._exit`
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    run(**serve(sys.argv[1]))
