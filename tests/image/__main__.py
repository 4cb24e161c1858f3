"""Builds a target of the Dockerfile in a fresh Debian root, and serves a tiny model from it as the image's user."""

import argparse
import os
import subprocess
import tempfile

import httpx

from image.root import Root
from support import families
from support.cluster import Cluster, eventually
from support.media import picture, user
from support.reference import Reference

_TRITON = """
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }'''
print(compile_module_from_src(source, "probe"))
"""
_VLLM = """
import common.engine.vllm.core, common.engine.vllm.rank_without_flashinfer, common.engine.vllm.scheduler, nixl
import common.engine.vllm.private_names as names, common.models.vllm.processor, common.models.vllm.tower
names.check_classes()
"""


def serve(root):
    (model := root.folder / "model").mkdir(exist_ok=True)
    families.save_qwen3_vl(model)
    subprocess.run(["chmod", "-R", "a+rX", model], check=True)
    messages = user(picture(1, (130, 70)), "What?")
    with Cluster("/model", prints_log=False) as cluster:
        flags = ["--model", "/model", "--port", str(cluster.port), "--device", "cpu", "--dtype", "float32"]
        launcher = subprocess.Popen(root.command(*root.entrypoint, "up", *flags, TINI_SUBREAPER="1"))
        cluster.processes.append(launcher)

        def is_ready():
            assert launcher.poll() is None, "triptych up has ended"
            try:
                return sum(node["state"] == "ready" for node in cluster.nodes()) == 3
            except httpx.TransportError:
                return False

        eventually(is_ready, timeout_s=600)
        Reference(model).check(cluster.chat(messages), messages, 16)
        assert not any(node["fallbacks"] for node in cluster.nodes()), cluster.nodes()


def check(root, target):
    serve(root)
    for script in (_TRITON, _VLLM) if target == "cuda" else ():
        subprocess.run(root.command("python", "-c", script), check=True)
    print(f"The {target} target works")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("cpu", "cuda"))
    parser.add_argument("--without-arg", action="append", default=[], help="leave this ARG unset; repeatable")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="triptych-root-") as folder:
        os.chmod(folder, 0o755)  # noqa: PTH101
        root = Root(folder)
        root.bootstrap()
        root.build(options.target, options.without_arg)
        check(root, options.target)
