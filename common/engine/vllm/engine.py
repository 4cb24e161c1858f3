"""vLLM's engine core, stepped by a node. Every method but `kv_bytes` belongs to the compute thread."""

import json
import secrets
import time
from collections.abc import Callable
from socket import socket
from typing import Any

import msgspec
import torch
from blake3 import blake3
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.v1.engine import EngineCoreRequest, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec

from common.engine.vllm.job import Job, Report
from common.engine.vllm.rank import POSITIONS
from common.engine.vllm.rank_messages import RankSetup
from common.engine.vllm.sampling import vllm_params
from common.identity import ModelId
from common.rpc.protocol import Generation, LocalPrefill
from common.scheduling.sampling_params import Logprobs, SamplingParams
from common.scheduling.step_profile import CALIBRATED_PROMPT_TOKENS, StepProfiler
from common.scheduling.tenant import Priority


class VllmEngine:
    def __init__(
        self, config: Any, ranks: RankSetup | None, side_channel: socket, on_death: Callable[[], None]
    ) -> None:
        def executor(config: Any) -> Any:
            workers = Executor.get_class(config)(config)
            workers.collective_rpc("triptych_prepare", args=(ranks and msgspec.msgpack.encode(ranks),))
            return workers

        meaning = _meaning_of_kv(config)  # loading the model may change its config
        config.scheduler_config.get_scheduler_cls().side_channel = side_channel
        self._core = EngineCore(config, executor, log_stats=False, executor_fail_callback=on_death)
        self._scheduler = self._core.scheduler
        self._pool = self._scheduler.kv_cache_manager.block_pool
        self._is_decode: bool = config.kv_transfer_config.is_kv_consumer
        self._report = Report()
        self.blocks: int = self._pool.get_num_free_blocks()
        self._groups = self._scheduler.kv_cache_config.kv_cache_groups
        self._ranks: int = config.parallel_config.tensor_parallel_size
        specs = [group.kv_cache_spec for group in self._groups]
        self.block_sizes = [spec.block_size if type(spec) is FullAttentionSpec else None for spec in specs]
        self.vocabulary: int = config.model_config.get_vocab_size()
        self.kv_tokens: int = self.blocks * config.cache_config.block_size
        self.max_tokens: int = min(config.model_config.max_model_len, self.kv_tokens)
        (handshake,) = self._core.model_executor.get_kv_connector_handshake_metadata()[0].values()
        digest = blake3(f"{meaning} {handshake.compatibility_hash}".encode()).hexdigest(4)
        cache = config.cache_config
        self.kv_format = f"block-size={cache.block_size} kv-cache-dtype={cache.cache_dtype} config={digest}"

    def kv_bytes(self, tokens: int) -> int:
        """Of a prompt's blocks on all ranks. A decode node that has cached some of them reads less."""
        specs = ((group.kv_cache_spec, len(group.layer_names)) for group in self._groups)
        return self._ranks * sum(
            -(-tokens // spec.block_size) * spec.page_size_bytes * layers for spec, layers in specs
        )

    def calibrate(self, model: ModelId, profiler: StepProfiler, prompt_profiler: StepProfiler) -> None:
        """vLLM compiles some operations at their first use, and for a single token again. Later runs are timed."""
        chunk_tokens = CALIBRATED_PROMPT_TOKENS if self._is_decode else self._scheduler.max_num_scheduled_tokens
        for number, length in enumerate((2, 2, min(chunk_tokens, self.max_tokens - 2))):
            work = Generation(
                number, model, [secrets.randbelow(self.vocabulary)] * length, length, SamplingParams(2), 0
            )
            self.add(Job(work, work.token_ids, 2, [], None, None))
            while self._scheduler.has_unfinished_requests():
                started_s = time.monotonic()
                if (size := self.step(Priority.BACKGROUND).tokens_computed) and number:
                    (prompt_profiler if self._is_decode and size > 1 else profiler).record(
                        size, time.monotonic() - started_s
                    )
            self.remove(work.attempt)

    def add(self, job: Job) -> None:
        request_id = str(job.work.attempt)
        if request_id in self._scheduler.requests:  # an ended attempt of this number still holds blocks
            self._report.failed.append(job.work.attempt)
            return
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=job.token_ids,
            mm_features=_features(job),
            sampling_params=vllm_params(job),
            pooling_params=None,
            arrival_time=job.work.arrival_ns / 1e9,
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        prepared, wave = self._core.preprocess_add_request(request)
        if isinstance(job.work, LocalPrefill):
            cached_tokens = self._scheduler.kv_cache_manager.get_computed_blocks(prepared)[1]
            if not (job.work.suits(cached_tokens) and self._scheduler.order.can_begin(prepared)):
                self._report.declined.append(job.work.attempt)
                return
            self._report.accepted[job.work.attempt] = cached_tokens
        elif self._is_decode:
            self._scheduler.unconfirmed.add(request_id)
        self._scheduler.pages[request_id] = {}
        self._core.add_request(prepared, wave)
        self._scheduler.order.add(self._scheduler.requests[request_id], job.work)

    def land(self, attempt: int, piece: int, pages: list[int]) -> None:
        self._scheduler.pages[str(attempt)][piece] = pages

    def confirm(self, attempt: int) -> None:
        self._scheduler.unconfirmed.discard(str(attempt))

    def remove(self, attempt: int) -> None:
        """In any state: waiting, running, or finished and holding KV for a decode node."""
        request_id = str(attempt)
        request = self._scheduler.requests.get(request_id)
        if request and request.is_finished() and not self._is_decode:
            self._scheduler.end_lease(request_id)
        self._core.abort_requests([request_id])
        self._scheduler.unconfirmed.discard(request_id)
        self._scheduler.pages.pop(request_id, None)

    def step(self, least: Priority, prefill_budget: int = CALIBRATED_PROMPT_TOKENS) -> Report:
        report, self._report = self._report, Report()
        self._scheduler.report, order = report, self._scheduler.order
        order.least, order.prefill_budget = least, prefill_budget
        outputs, has_run = self._core.step_fn()
        self._core.post_step(has_run)
        for output in outputs[0].outputs if outputs and 0 in outputs else ():
            attempt = int(output.request_id)
            report.tokens.setdefault(attempt, []).extend(_tokens(output))
            if output.prefill_stats:
                report.cached_tokens[attempt] = output.prefill_stats.num_local_cached_tokens
            if output.finish_reason in (FinishReason.STOP, FinishReason.LENGTH):
                report.finished[attempt] = output.kv_transfer_params
            elif output.finished:
                report.failed.append(attempt)
        if self._is_decode:  # vLLM would compute these again, without their embeddings
            self._core.abort_requests([str(attempt) for attempt in report.preempted])
        has_stopped = not report.tokens_computed and self._core.batch_queue
        report.must_poll = self._scheduler.must_poll or bool(has_stopped)
        report.blocks_used = self.blocks - self._pool.get_num_free_blocks()
        return report


def _tokens(output: Any) -> list[tuple[int, Logprobs | None]]:
    if output.new_logprobs is None:
        return [(token, None) for token in output.new_token_ids]
    rows = zip(output.new_logprobs.logprob_token_ids.tolist(), output.new_logprobs.logprobs.tolist(), strict=True)
    return [(ids[0], Logprobs(odds[0], list(zip(ids[1:], odds[1:], strict=True)))) for ids, odds in rows]


def _meaning_of_kv(config: Any) -> str:
    """vLLM's own check leaves these out, and would decode from KV that another model computed."""
    model = config.model_config
    text = model.hf_text_config.to_dict() | {"_name_or_path": ""}
    rope = text.get("rope_parameters") or {}
    is_long = rope.get("rope_type") == "longrope" and model.max_model_len  # which chooses between two tables
    facts = text, is_long, model.quantization, model.quantization_config, model.disable_sliding_window
    return json.dumps(facts, default=str)


def _features(job: Job) -> list[Any]:
    features = [
        MultiModalFeatureSpec(
            None, "image", media_span.key.hex(), PlaceholderRange(media_span.start, media_span.stop - media_span.start)
        )
        for media_span in job.media_spans
    ]
    if features and job.mrope_positions is not None:
        positions = MultiModalFieldElem(torch.tensor(job.mrope_positions), MultiModalBatchedField(keep_on_cpu=True))
        features[0].data = MultiModalKwargsItem({POSITIONS: positions})
    return features
