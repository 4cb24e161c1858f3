"""How the settings appear on the command line: their groups in --help, and vLLM's names for them."""

from difflib import get_close_matches

from pydantic import BaseModel

GROUPS = {
    "Start here": "model served_model_name host port api_key max_model_len dtype device quantization config",
    "Model": "revision trust_remote_code chat_template tool_call_parser reasoning_parser registry family load_format "
    "load_timeout_s",
    "Layout": "node workers encode prefill decode duty encode_port target_ttft_s target_media_ttft_s target_gap_s "
    "local_prefill_tokens transport",
    "Access": "admin_key keys_file requests_per_minute tokens_per_minute allowed_origins ssl_certfile ssl_keyfile "
    "allowed_local_media_path media_hosts media_networks cluster_secret allow_insecure peer_networks",
    "Memory and speed": "kv_cache_size gpu_memory_share max_batch chunk_tokens embedding_cache_size encode_batch "
    "encode_batch_rows media_cache_size weight_cache_size kernels threads nice",
    "The vLLM engine": "engine tensor_parallel_size lora_modules engine_args kv_port",
    "Logs and metrics": "log_level log_format metrics_port otlp_endpoint",
    "Limits": "max_requests max_waiting max_body_size body_buffer_size max_media_size media_disk_size "
    "media_buffer_size max_items max_pixels max_video_frames max_duration_s",
    "Timeouts": "node_wait_s stall_timeout_s upload_timeout_s media_timeout_s decoder_timeout_s step_timeout_s "
    "silence_limit_s handover_after_s drain_timeout_s",
}
GROUP_OF = {name: title for title, names in GROUPS.items() for name in names.split()}
"""In the order of --help."""

VLLM_NAMES = {
    "max_num_seqs": "max_batch",
    "max_num_batched_tokens": "chunk_tokens",
    "gpu_memory_utilization": "gpu_memory_share",
    "kv_cache_memory_bytes": "kv_cache_size",
    "otlp_traces_endpoint": "otlp_endpoint",
}
VLLM_COUNTERPARTS = {
    "--limit-mm-per-prompt": "Use --max-items, which counts all kinds together",
    "--allowed-media-domains": "Use --media-hosts",
    "--mm-processor-kwargs": "Send mm_processor_kwargs in each request",
    "--data-parallel-size": "Every GPU is used without it, and --workers sets a number",
    "--uvicorn-log-level": "Use --log-level",
}
"""For vLLM's flags whose values would mean something else here."""
SHORT_FLAGS = {"tensor_parallel_size": "-tp", "quantization": "-q"}
ENGINE_SWITCHES = "--enable-prefix-caching", "--enable-chunked-prefill"
ALWAYS_ON = "--enable-auto-tool-choice", *ENGINE_SWITCHES
"""vLLM's switches for what Triptych does in any case. The vLLM engine still gets those that are its own."""


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def spellings(field: str) -> list[str]:
    theirs = [flag(name) for name, ours in VLLM_NAMES.items() if ours == field]
    return [flag(field), *theirs, *([SHORT_FLAGS[field]] if field in SHORT_FLAGS else [])]


def nearest_field(name: str, *kinds: type[BaseModel]) -> str | None:
    fields = {field for kind in kinds for field in kind.model_fields}
    known = fields | {theirs for theirs, ours in VLLM_NAMES.items() if ours in fields}
    return next(iter(get_close_matches(name.lstrip("-").replace("-", "_"), sorted(known), n=1, cutoff=0.7)), None)
