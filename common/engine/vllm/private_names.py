"""The names inside vLLM that we call, override or replace. Add to these lists whenever you rely on another."""

from typing import Any

from vllm import SamplingParams, _custom_ops, envs
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.sample import sampler

from common.private_names import require_names


def _require(owner: object, names: str) -> None:
    require_names("vllm", owner, *names.split())


def check_classes() -> None:
    """What can be checked before the weights are loaded."""
    _require(envs, "VLLM_ENABLE_V1_MULTIPROCESSING VLLM_USE_V2_MODEL_RUNNER VLLM_NIXL_SIDE_CHANNEL_HOST")
    _require(envs, "VLLM_SSM_CONV_STATE_LAYOUT")
    _require(envs, "VLLM_USE_FLASHINFER_SAMPLER VLLM_ALLREDUCE_USE_FLASHINFER VLLM_USE_DEEP_GEMM")
    _require(Scheduler, "schedule _ec_transfer_pending _try_schedule_encoder_inputs _preempt_request")
    _require(Scheduler, "_handle_blocked_waiting_request _update_from_kv_xfer_finished _get_local_prefix_cache_hit")
    _require(SchedulerOutput, "ec_connector_metadata")
    _require(ECConnectorBase, "_get_connector_metadata")
    _require(_custom_ops, "rotary_embedding")
    _require(sampler, "batched_count_greater_than")
    _require(base_worker, "compute_nixl_compatibility_hash")
    _require(metadata, "compute_nixl_compatibility_hash")
    request = Request("0", [0], SamplingParams(max_tokens=1), None)
    _require(request, "next_decode_eligible_step prefill_stats mm_features kv_transfer_params arrival_time")
    _require(request, "spec_token_ids")
    _require(request, "num_computed_tokens num_prompt_tokens num_output_tokens num_tokens max_tokens num_preemptions")
    _require(request.prefill_stats, "num_local_cached_tokens")


def check_scheduler(scheduler: Any) -> None:
    _require(scheduler, "requests running waiting kv_holding_waiting current_step block_size max_model_len")
    _require(scheduler, "max_num_scheduled_tokens max_num_active_reqs kv_cache_manager kv_cache_config connector")
    _require(scheduler, "finished_req_ids finished_recving_kv_req_ids failed_recving_kv_req_ids scheduler_config")
    _require(scheduler, "num_spec_tokens max_num_running_reqs lora_config dynamic_sd_lookup make_spec_decoding_stats")
    _require(scheduler.scheduler_config, "long_prefill_token_threshold disable_chunked_mm_input")
    _require(scheduler.kv_cache_manager, "block_pool get_computed_blocks")
    if scheduler.connector:
        _require(scheduler.connector, "connector_scheduler")
        connector = scheduler.connector.connector_scheduler
        _require(connector, "_get_remote_prefill_token_count _truncate_request_for_prefill")
        _require(connector, "_reqs_need_send side_channel_port")


def check_core(core: Any) -> None:
    _require(core, "scheduler model_executor preprocess_add_request step_fn post_step batch_queue")


def check_worker(worker: Any) -> None:
    _require(worker, "determine_available_memory get_model get_kv_cache_spec model_runner")
    _require(worker.model_runner, "profile_run")
    _require(worker.vllm_config, "num_speculative_tokens")
    if worker.lora_config:
        _require(worker.model_runner.lora_manager, "_adapter_manager")
        _require(worker.model_runner.lora_manager._adapter_manager, "modules get_adapter")
    if worker.speculative_config:
        _require(worker.model_runner.rejection_sampler, "apply_logits_processors")
        _require(worker.model_runner.input_batch, "logitsprocs spec_token_ids")
    if worker.model_config.uses_mrope:
        _require(worker.get_model(), "get_mrope_input_positions")


def check_deepstack(model: Any) -> None:
    """Its buffers do not exist until we make them, so the methods that use them stand in."""
    _require(model, "use_deepstack deepstack_num_level multiscale_dim")
    _require(model, "_get_deepstack_input_embeds _set_deepstack_input_embeds")
