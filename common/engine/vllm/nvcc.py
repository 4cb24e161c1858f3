"""Keeps vLLM from the kernels that it would compile with nvcc, on a host that has only a driver."""

import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from common.device.compute import Compute

_FLASHINFER_SWITCHES = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER"
_DEEP_GEMM_SWITCH = "VLLM_USE_DEEP_GEMM"


def avoid_missing_nvcc(arguments: Any, compute: Compute) -> None:
    """Changes vLLM's `EngineArgs` and environment. What the operator has asked for stays."""
    # FlashInfer runs `ninja`, which lies beside Python, also where the virtual environment is not activated.
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if (problem := _nvcc_problem()) is None:
        return
    left_out = ["DeepGEMM"] if os.environ.setdefault(_DEEP_GEMM_SWITCH, "0") == "0" else []
    if not find_spec("flashinfer_jit_cache"):  # which `vllm download-kernels` installs
        left_out.append("FlashInfer")
        _avoid_flashinfer(arguments)
    if left_out:
        compute.fall_back(f"vLLM's built-in kernels in place of {' and '.join(left_out)} by default: {problem}")


def _avoid_flashinfer(arguments: Any) -> None:
    switches = [os.environ.setdefault(name, "0") for name in _FLASHINFER_SWITCHES]
    arguments.additional_config = {"gdn_prefill_backend": "triton", **arguments.additional_config}
    backends = arguments.attention_backend, arguments.attention_config.backend, arguments.gdn_prefill_backend
    named = (*backends, arguments.additional_config["gdn_prefill_backend"])
    if set(switches) == {"0"} and not any("flashinfer" in str(backend).lower() for backend in named):
        arguments.worker_extension_cls = "common.engine.vllm.rank_without_flashinfer.RankExtension"


def _nvcc_problem() -> str | None:
    """It is sought where FlashInfer and DeepGEMM seek it. They do not use the one among vLLM's requirements."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = Path(home, "bin/nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    wanted = (torch.version.cuda or "").partition(".")[0]
    try:
        answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return f"there is no nvcc. Set CUDA_HOME to a CUDA {wanted} toolkit"
    if not re.search(rf"release {wanted}\.", answer):
        return f"{nvcc} is not of torch's CUDA version. Set CUDA_HOME to a CUDA {wanted} toolkit"
    return None
