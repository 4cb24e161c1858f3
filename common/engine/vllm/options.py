"""Turns a node's settings into vLLM's environment and configuration."""

import os
import secrets
import shlex
from pathlib import Path
from typing import Any, NoReturn

import torch

from common.config.checkpoint import Checkpoint
from common.config.resources import usable_cores
from common.config.settings import KvSettings, LoadFormat
from common.config.vllm import require_vllm
from common.device.compute import Compute
from common.device.memory import host_pool_bytes
from common.engine.interface import EngineConfig
from common.engine.vllm.nvcc import avoid_missing_nvcc
from common.errors import StartupError
from common.rpc.address import is_loopback
from common.transfer.nixl_agent import prepare_ucx

_PACKAGE = "common.engine.vllm"
# A lease that ran out would let decode read reused blocks without an error. Ours end only when we say so.
_LEASE_S = 10 * 365 * 86_400
_ADAPTERS_IN_A_STEP, _ADAPTERS_KEPT = 4, 16
_UNSUPPORTED = (
    *("pipeline_parallel_size", "data_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"),
    *("enable_tower_connector_lora", "default_mm_loras", "language_model_only", "revision", "tokenizer"),
)


def prepare_environment(settings: KvSettings) -> None:
    """Call this before vLLM is imported and before CUDA is used."""
    require_vllm("--engine vllm", "nixl")
    prepare_ucx(is_loopback(settings.host))
    if first := settings.device.partition(":")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ranks_first(visible, int(first), settings.tensor_parallel_size)
    if "VLLM_LOGGING_LEVEL" not in os.environ:
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(Path(__file__).with_name("logging.json")))
    threads = max(1, (settings.threads or usable_cores()) // settings.tensor_parallel_size)
    for name, value in {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # a node's ranks are on one host
        "PYTHONWARNINGS": "ignore:resource_tracker,ignore::FutureWarning",  # it unlinks the ranks' memory, as it should
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the roles may share cores
        "OMP_NUM_THREADS": str(threads),
    }.items():
        os.environ.setdefault(name, value)
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # the first runner is the one that a CPU can test
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": settings.host,
        "VLLM_SSM_CONV_STATE_LAYOUT": "DS",  # the only one in which NixlConnector moves a recurrent state
    }


def ranks_first(visible: str, first: int, ranks: int) -> str:
    """vLLM's ranks take the first GPUs that they see. The others stay visible, for CUDA IPC with encoders on them."""
    gpus = visible.split(",") if visible else []
    if first + ranks > len(gpus):
        raise StartupError(f"{ranks} rank(s) from cuda:{first} on need {first + ranks} GPUs, but there are {len(gpus)}")
    return ",".join(gpus[first:] + gpus[:first])


def engine_config(node: EngineConfig, checkpoint: Checkpoint, compute: Compute) -> Any:
    from vllm.config import ECTransferConfig, KVTransferConfig
    from vllm.platforms import current_platform

    settings, duty = node.settings, node.duty
    if current_platform.device_type != compute.device.type:
        raise StartupError(f"the device is {compute.device}, but this vLLM is for {current_platform.device_type!r}")
    ours: dict[str, Any] = {
        "model": str(checkpoint.folder),
        "trust_remote_code": checkpoint.trusts_code,
        "dtype": compute.dtype_name,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "worker_extension_cls": f"{_PACKAGE}.rank.RankExtension",
        "logits_processors": [f"{_PACKAGE}.sampling:ExactSampling"],
        "scheduler_cls": None,
        "scheduling_policy": "fcfs",
        "logprobs_mode": "raw_logprobs",
        "kv_transfer_config": KVTransferConfig(
            kv_connector="NixlConnector",
            # "kv_both" is deprecated. A consumer offers its KV all the same to a request that asks for that.
            kv_role="kv_consumer" if duty.decodes else "kv_producer",
            kv_load_failure_policy="fail",  # decode has no embeddings to recompute with
            kv_connector_extra_config={"kv_lease_duration": _LEASE_S, "num_threads": 0},
            **({"kv_buffer_device": "cpu"} if compute.device.type == "cpu" else {}),
        ),
        "ec_transfer_config": None,
        "limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0) if checkpoint.has_tower else {},
        "enable_mm_embeds": checkpoint.has_tower,
        "mm_processor_cache_gb": 0,
    }
    if duty.prefills:
        ours["async_scheduling"] = False  # an embedding's pages are reused as soon as its step has returned
    if duty.prefills and checkpoint.has_tower:
        ours["ec_transfer_config"] = ECTransferConfig(
            ec_connector="EmbeddingConnector", ec_connector_module_path=f"{_PACKAGE}.rank", ec_role="ec_consumer"
        )
    defaults: dict[str, Any] = {
        "max_num_seqs": node.max_batch or None,
        "max_num_batched_tokens": node.chunk_tokens_on(compute) + node.max_batch if duty.prefills else None,
        "load_format": "dummy" if settings.load_format is LoadFormat.DUMMY else None,
        "kv_cache_memory_bytes": settings.kv_cache_size
        or (host_pool_bytes() if compute.device.type == "cpu" else None),
        "gpu_memory_utilization": settings.gpu_memory_share,
        "seed": secrets.randbits(31),  # or every node would draw the same numbers for unseeded requests
        "max_model_len": settings.max_model_len or -1,  # -1: the model's context, or what the pool holds
        "max_loras": _ADAPTERS_IN_A_STEP,
        "block_size": 32 if compute.device.type == "cpu" else None,
    }
    arguments = _parse(settings.engine_args, {k: v for k, v in defaults.items() if v is not None}, ours)
    if arguments.speculative_config or arguments.spec_method or arguments.spec_model:
        _prepare_speculation(arguments, defaults["max_num_batched_tokens"])
    arguments.max_cpu_loras = arguments.max_cpu_loras or max(_ADAPTERS_KEPT, arguments.max_loras)
    arguments.additional_config = {**arguments.additional_config, "triptych": _graph_key(node, checkpoint)}
    if compute.device.type == "cuda":
        avoid_missing_nvcc(arguments, compute)
    config = arguments.create_engine_config()
    if arguments.async_scheduling:  # decode's default on a GPU. On a CPU, vLLM would ignore the flag.
        config.scheduler_config.async_scheduling = True
    kind = "AsyncHandoffScheduler" if config.scheduler_config.async_scheduling else "HandoffScheduler"
    config.scheduler_config.scheduler_cls = f"{_PACKAGE}.scheduler.{kind}"
    return config


def _graph_key(node: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """What shapes a compiled graph, but is not otherwise in the key of vLLM's cache, whose graphs load unchecked.

    A model with towers is called with embeddings and not with tokens. A rank that prefills turns on deepstack, with
    as many levels as the rows are wide.
    """
    return {"duty": node.duty.value, "has_tower": checkpoint.has_tower, "row_width": checkpoint.embedding_width}


def _prepare_speculation(arguments: Any, default_step_tokens: int | None) -> None:
    if arguments.async_scheduling:
        raise StartupError("vLLM's options: --async-scheduling is not supported with --speculative-config")
    arguments.async_scheduling = False  # our sampler must know a step's drafts
    arguments.logits_processors = None  # the ranks add ours themselves
    if default_step_tokens and arguments.max_num_batched_tokens == default_step_tokens:
        drafts = (arguments.speculative_config or {}).get("num_speculative_tokens") or arguments.spec_tokens or 0
        arguments.max_num_batched_tokens += drafts * (arguments.max_num_seqs or 0)


def _parse(text: str, defaults: dict[str, Any], ours: dict[str, Any]) -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"vLLM's options: {message}")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.error = refuse
    parser.set_defaults(**defaults)
    plain, given = parser.parse_args([]), parser.parse_args(shlex.split(text))
    for name in (*ours, *_UNSUPPORTED):
        if getattr(given, name) != getattr(plain, name):
            refuse(f"--{name.replace('_', '-')} is {'set by Triptych' if name in ours else 'not supported'}")
    vars(given).update(ours)
    return EngineArgs.from_cli_args(given)
