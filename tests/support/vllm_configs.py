"""Runs in vLLM's environment, and prints what vLLM makes of several nodes' settings for the model in a folder."""

import json
import os
import sys
from dataclasses import replace

import torch

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.device.compute import Compute
from common.engine.interface import EngineConfig
from common.engine.vllm.nvcc import avoid_missing_nvcc
from common.engine.vllm.options import engine_config, prepare_environment
from common.scheduling.duty import Duty


def graph_keys(folder):
    settings = KvSettings(model=folder, engine="vllm", device="cpu")
    prepare_environment(settings)
    checkpoint = fetch_checkpoint(settings, weights=False)

    def key(duty, flags="", model=checkpoint):
        flags = f"""--max-num-seqs 8 --max-num-batched-tokens 512 --additional-config '{{"own": 1}}' {flags}"""
        node = EngineConfig(settings.model_copy(update={"engine_args": flags}), duty)
        config = engine_config(node, model, Compute.for_vllm(settings, model))
        assert config.additional_config["own"] == 1
        return config.compute_hash()

    no_tower = replace(checkpoint, architecture=replace(checkpoint.architecture, family=None))
    shallow = replace(checkpoint)
    shallow.config.vision_config.deepstack_visual_indexes = [0]
    return {
        "again": key(Duty.PREFILL),
        **{duty.value: key(duty) for duty in (Duty.PREFILL, Duty.DECODE, Duty.BOTH)},
        "no tower": key(Duty.DECODE, model=no_tower),
        "shallow": key(Duty.PREFILL, model=shallow),
        **{f"{slots} slots": key(Duty.PREFILL, f"--enable-lora --max-loras {slots}") for slots in (1, 2)},
    }


def without_nvcc(cuda_home, variables, **flags):
    from vllm import EngineArgs, envs

    before, compute = dict(os.environ), Compute(torch.device("cuda:0"), torch.bfloat16, None, [])
    os.environ |= {"CUDA_HOME": cuda_home, **variables}
    avoid_missing_nvcc(arguments := EngineArgs(**flags), compute)
    outcome = {
        "switches": [envs.VLLM_USE_FLASHINFER_SAMPLER, envs.VLLM_ALLREDUCE_USE_FLASHINFER, envs.VLLM_USE_DEEP_GEMM],
        "gdn": arguments.additional_config.get("gdn_prefill_backend"),
        "hides": "without_flashinfer" in arguments.worker_extension_cls,
        "fallbacks": compute.fallbacks,
    }
    os.environ.clear()
    os.environ |= before
    return outcome


if __name__ == "__main__":
    folder, toolkits, out = sys.argv[1:]
    results = {
        "keys": graph_keys(folder),
        **{name: without_nvcc(f"{toolkits}/{name}", {}) for name in ("none", "old", "fitting")},
        "sampler": without_nvcc(f"{toolkits}/none", {"VLLM_USE_FLASHINFER_SAMPLER": "1"}),
        "backend": without_nvcc(f"{toolkits}/none", {}, attention_backend="FLASHINFER"),
    }
    import common.engine.vllm.rank_without_flashinfer  # noqa: F401

    with open(out, "w") as file:  # noqa: PTH123
        json.dump(results, file)
