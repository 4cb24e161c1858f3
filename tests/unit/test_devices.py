"""The choice of device and dtype. The real torch and CUDA runtime meet a stand-in for an old driver's library."""

import os
import subprocess
import sys

import pytest
import torch

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Dtype, NodeSettings
from common.device.compute import Compute, gpu_dtype
from common.device.cuda import has_code_for
from common.device.driver import Driver
from common.rpc.address import reserve_port
from support import tiny
from support.cluster import Cluster
from support.devices import HAS_GPU, needs_gpu

_OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
"""
meets_old_driver = pytest.mark.skipif(HAS_GPU or not torch.version.cuda, reason="needs torch for CUDA, and no GPU")
PYPI_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / "libcuda.so.1"], input=_OLD_DRIVER.encode(), check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.slow
@meets_old_driver
def test_with_an_old_driver_auto_serves_on_the_cpu_and_says_why(tiny_vlm, old_driver):
    with Cluster(tiny_vlm) as cluster:
        cluster.up("--workers", 1, "--kv-cache-size", "4MiB", env=old_driver)
        for node in cluster.node("encode"), cluster.node("worker"):
            assert node["device"] == "cpu"
            assert "supports CUDA 11.4" in node["fallbacks"][0] and node["fallbacks"][0] in cluster.log()


@pytest.mark.slow
@meets_old_driver
@pytest.mark.parametrize("command", ["up", "worker"])
def test_with_an_old_driver_cuda_fails_and_names_both_versions(llama, old_driver, command):
    flags = ["--model", llama, "--device", "cuda", "--port", str(reserve_port())]
    ended = subprocess.run([sys.executable, "-m", "triptych", command, *flags], env=old_driver, capture_output=True)
    error = ended.stderr.decode()
    assert ended.returncode == 1 and "Traceback" not in error
    assert "supports CUDA 11.4" in error and f"built for CUDA {torch.version.cuda}" in error


def test_each_mismatch_of_driver_and_torch_is_named():
    driver = Driver((12, 2), "535.183.01")
    assert all(fact in driver.problem("13.0") for fact in ("driver 535.183.01", "driver 580 or later", "Update"))
    assert driver.problem("12.8") is None  # minor versions are compatible
    assert "torch has no CUDA" in driver.problem(None)
    assert "libcuda.so.1 is missing" in Driver(None).problem("13.0")


def test_a_gpu_needs_code_of_its_generation_or_older_ptx():
    capabilities = (6, 1), (7, 0), (7, 5), (8, 9), (11, 0), (12, 1)
    assert [each for each in capabilities if has_code_for(each, PYPI_ARCHITECTURES)] == [(7, 5), (8, 9), (12, 1)]
    assert has_code_for((11, 0), ["sm_90a", "compute_90"]) and has_code_for((9, 4), ["gfx942"])


def checkpoint_in(folder, dtype, model_type="llama"):
    from transformers import AutoConfig

    AutoConfig.for_model(model_type, **tiny.TEXT, dtype=dtype).save_pretrained(folder)
    return fetch_checkpoint(NodeSettings(model=str(folder)), weights=False)


@pytest.mark.parametrize(
    ("model_type", "saved", "on_ampere", "on_turing"),
    [
        ("llama", "float16", torch.float16, torch.float16),
        ("llama", "bfloat16", torch.bfloat16, torch.float16),
        ("llama", "float32", torch.bfloat16, torch.float16),
        ("gemma2", "bfloat16", torch.bfloat16, torch.float32),
    ],
)
def test_auto_keeps_float16_on_a_gpu(tmp_path, model_type, saved, on_ampere, on_turing):
    checkpoint = checkpoint_in(tmp_path, saved, model_type)
    assert [gpu_dtype(Dtype.AUTO, checkpoint, has_bfloat16) for has_bfloat16 in (True, False)] == [on_ampere, on_turing]
    assert gpu_dtype(Dtype.FLOAT32, checkpoint, has_bfloat16=True) is torch.float32


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_on_a_cpu_vllm_takes_the_encoders_dtype_and_both_report_it(tmp_path, monkeypatch, kernels, is_fast):
    monkeypatch.setattr("common.device.compute._has_fast_bfloat16", lambda: is_fast)
    arguments = NodeSettings(device="cpu", kernels=kernels), checkpoint_in(tmp_path, "float16")
    encoder, vllm = Compute.choose(*arguments), Compute.for_vllm(*arguments)
    assert encoder.dtype is vllm.dtype is (torch.bfloat16 if is_fast or kernels == "auto" else torch.float32)
    assert encoder.fallbacks == vllm.fallbacks and "float16" in vllm.fallbacks[0]


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_vllm_takes_the_encoders_dtype_and_cudnn_plans_no_attention(tmp_path):
    arguments = NodeSettings(), checkpoint_in(tmp_path, "float16")
    assert Compute.choose(*arguments).dtype is Compute.for_vllm(*arguments).dtype is torch.float16
    assert not torch.backends.cuda.cudnn_sdp_enabled()
