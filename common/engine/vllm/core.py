"""vLLM's engine core, stepped by `VllmEngine`. Every method belongs to the compute thread."""

import json
import secrets
import time
from collections.abc import Callable
from socket import socket
from typing import Any

import msgspec
import torch
from blake3 import blake3
from vllm.lora.request import LoRARequest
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

from common.device.sizing import Pools
from common.engine.grammar import GrammarKey
from common.engine.interface import StepLimits
from common.engine.vllm.job import CoreReport, Job, Remote, Rows
from common.engine.vllm.kv_layout import KvLayout
from common.engine.vllm.private_names import check_classes, check_core
from common.engine.vllm.rank import POSITIONS
from common.engine.vllm.rank_messages import RankSetup
from common.engine.vllm.sampling import vllm_params
from common.errors import StartupError
from common.private_names import require_names
from common.scheduling.duty import Duty
from common.scheduling.sampling_params import Logprobs, SamplingParams
from common.scheduling.step_profile import CALIBRATED_PROMPT_TOKENS, StepProfiler
from common.transfer.ucx import UcxPatch

_WORKERS_ONLY = (
    "vLLM cannot hand the state of this model's layers from one node to another. "
    "Run it on workers: `triptych up --workers N`, or `triptych worker`"
)


class VllmCore:
    def __init__(
        self,
        config: Any,
        duty: Duty,
        chunk_tokens: int,
        pools: Pools,
        side_channel: socket,
        on_death: Callable[[], None],
    ) -> None:
        def executor(config: Any) -> Any:
            workers = Executor.get_class(config)(config)
            if adapter_slots:
                workers.collective_rpc("triptych_limit_adapters", args=(adapter_slots,))
                config.lora_config.max_loras = adapter_slots
            self.ucx_patches: list[UcxPatch] = workers.collective_rpc("triptych_prepare", args=(pools,))
            self.hands_over_kv: bool = all(workers.collective_rpc("triptych_settle_handoff"))
            if not self.hands_over_kv:
                if duty is not Duty.BOTH:
                    raise StartupError(_WORKERS_ONLY)
                config.kv_transfer_config = None
            return workers

        check_classes()
        self._is_on_cpu = config.device_config.device_type == "cpu"
        self.kept_adapters = adapter_slots = 0
        if lora := config.lora_config:
            self.kept_adapters, adapter_slots = lora.max_cpu_loras, lora.max_loras
            lora.max_cpu_loras = 2**30  # `AdapterCache` evicts them. vLLM would later read files that may have changed.
            if self._is_on_cpu:  # where the last slot's weights go to each request with no adapter, so it stays empty
                lora.max_loras += 1
        meaning = _meaning_of_kv(config)  # loading the model may change its config
        config.scheduler_config.get_scheduler_cls().side_channel = side_channel
        self._core = EngineCore(config, executor, log_stats=False, executor_fail_callback=on_death)
        check_core(self._core)
        self._scheduler = self._core.scheduler
        self._pool = self._scheduler.kv_cache_manager.block_pool
        self._duty, self._order = duty, self._scheduler.order
        if duty.decodes:  # else a whole step is a chunk, also if --max-num-batched-tokens has set its size
            self._order.chunk_tokens = min(chunk_tokens, self._order.chunk_tokens)
        self._compiling: dict[int, tuple[GrammarKey, Job]] = {}
        self.layout: KvLayout = self._order.layout
        self._ranks: int = config.parallel_config.tensor_parallel_size
        self._speculates = bool(config.speculative_config)
        # On a CPU, it would divide the drafts' logits by uninitialized memory, and fail on top_k in a step with none.
        self._vllm_may_draw = not (self._is_on_cpu and self._speculates)
        self._threads = 0  # the ranks' last share of the cores; without one they use all
        self.vocabulary: int = config.model_config.get_vocab_size()
        self.ignores_two_way_attention: bool = self._is_on_cpu and config.model_config.is_mm_prefix_lm
        self.longest_run: int | None = self._order.longest_run
        self._audio_token = getattr(config.model_config.hf_config, "audio_token_id", None)
        if self.hands_over_kv:
            (handshake,) = self._core.model_executor.get_kv_connector_handshake_metadata()[0].values()
            meaning += handshake.compatibility_hash
        cache = config.cache_config
        digest = blake3(f"{meaning} {self.layout.states}".encode()).hexdigest(4)
        self.kv_format = f"block-size={cache.block_size} kv-cache-dtype={cache.cache_dtype} config={digest}"

    def calibrate(self, profiler: StepProfiler, prompt_profiler: StepProfiler) -> None:
        """vLLM compiles some operations at their first use, and for a single token again. Later runs are timed."""
        lengths = [2, 2]
        lengths += [CALIBRATED_PROMPT_TOKENS] if self._duty.decodes else []
        lengths += [self._order.chunk_tokens] if self._duty.prefills else []
        for number, length in enumerate(lengths):
            tokens = [secrets.randbelow(self.vocabulary)] * min(length, self.layout.max_tokens - 2)
            attempt = secrets.randbits(63)  # ranks may remember where an earlier one of that number kept its state
            self.add(Job(attempt, Duty.BOTH, tokens, len(tokens), 2, SamplingParams(2)))
            while self._scheduler.has_unfinished_requests():
                step = self.step(StepLimits(0, self._threads)).report.step
                if step and number and (step.prompts or self._duty.decodes):
                    (prompt_profiler if step.prompts else profiler).record(
                        step.tokens, time.monotonic() - step.started_s
                    )
            self.remove(attempt)

    def open_inboxes(self, setup: RankSetup) -> None:
        self._core.model_executor.collective_rpc("triptych_open_inbox", args=(msgspec.msgpack.encode(setup),))

    def index_vocabulary(self, stop_tokens: frozenset[int]) -> None:
        self._core.model_executor.collective_rpc("triptych_index_vocabulary", args=(stop_tokens,))

    def add_adapter(self, id_: int, folder: str) -> str | None:
        """Why it cannot be served."""
        by_rank = self._core.model_executor.collective_rpc("triptych_add_adapter", args=(id_, folder))
        failure: str | None = next(filter(None, by_rank), None)
        if failure:
            self.remove_adapter(id_)
        return failure

    def remove_adapter(self, id_: int) -> None:
        self._core.remove_lora(id_)

    def add(self, job: Job) -> None:
        """vLLM hears of a job with a grammar only once the ranks have compiled that, beside their steps."""
        if key := GrammarKey.of(job.sampling, job.salt):
            self._compiling[job.attempt] = key, job
        else:
            self._submit(job)

    def _submit_compiled(self) -> None:
        priorities = {key: job.tenant.priority for key, job in self._compiling.values()}
        keys = sorted(priorities, key=priorities.__getitem__, reverse=True)
        by_rank = self._core.model_executor.collective_rpc("triptych_compile", args=(keys,))
        ready = {key for key, *answers in zip(keys, *by_rank, strict=True) if all(answers)}
        for attempt, (key, job) in list(self._compiling.items()):
            if key in ready:
                del self._compiling[attempt]
                self._submit(job)

    def _submit(self, job: Job) -> None:
        request_id = str(job.attempt)
        if request_id in self._scheduler.requests:  # an ended attempt of this number still holds blocks
            self._scheduler.news.failed.add(job.attempt)
            return
        request = EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=job.token_ids,
            mm_features=_features(job, self._audio_token),
            sampling_params=vllm_params(job, self._vllm_may_draw, self._speculates),
            pooling_params=None,
            arrival_time=job.arrival_ns / 1e9,
            lora_request=_lora_request(job),
            cache_salt=job.salt.hex() or None,
            data_parallel_rank=None,
        )
        prepared, wave = self._core.preprocess_add_request(request)
        if job.least_cached_tokens is not None:
            cached_tokens = self._scheduler.kv_cache_manager.get_computed_blocks(prepared)[1]
            if cached_tokens < job.least_cached_tokens or not self._order.can_begin(prepared):
                self._scheduler.news.report.declined.append(job.attempt)
                return
        if job.duty is Duty.DECODE:
            self._scheduler.unconfirmed.add(request_id)
        self._core.add_request(prepared, wave)
        self._order.add(self._scheduler.requests[request_id], job)
        if job.takes_embeddings:
            self._scheduler.expect_embeddings(request_id)

    def land(self, attempt: int, runs: dict[int, Rows]) -> None:
        self._scheduler.land(str(attempt), runs)

    def confirm(self, attempt: int) -> None:
        self._scheduler.unconfirmed.discard(str(attempt))

    def remove(self, attempt: int) -> None:
        """In any state: waiting, running, or finished and holding KV for a decode node."""
        request_id = str(attempt)
        request = self._scheduler.requests.get(request_id)
        if request and request.is_finished() and (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._scheduler.end_lease(request_id)
        self._core.abort_requests([request_id])
        self._scheduler.unconfirmed.discard(request_id)
        self._scheduler.arrivals.pop(request_id, None)
        self._compiling.pop(attempt, None)

    def step(self, limits: StepLimits) -> CoreReport:
        if self._compiling:
            self._submit_compiled()
        if self._is_on_cpu and limits.threads != self._threads:
            self._threads = limits.threads
            for_each_rank = max(1, limits.threads // self._ranks)
            self._core.model_executor.collective_rpc("triptych_use_threads", args=(for_each_rank,))
        self._order.limits, started_s = limits, time.monotonic()
        outputs, has_run = self._core.step_fn()
        self._core.post_step(has_run)
        news: CoreReport = self._scheduler.news
        self._scheduler.news = CoreReport()
        for output in outputs[0].outputs if outputs and 0 in outputs else ():
            attempt = int(output.request_id)
            news.report.tokens += [(attempt, token, logprobs) for token, logprobs in _tokens(output)]
            if output.finished and output.finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
                news.failed.add(attempt)
            elif output.kv_transfer_params:
                news.remotes[attempt] = msgspec.convert(output.kv_transfer_params, Remote)
        self._core.abort_requests(self._scheduler.take_abandoned())
        if news.report.step:
            news.report.step.started_s = started_s
        has_stopped = not news.report.step and self._core.batch_queue
        news.must_poll = self._scheduler.must_poll or bool(has_stopped or self._compiling)
        news.parked = {self._order.jobs[request].attempt for request in self._order.parked}
        news.blocks_used = self.layout.pool_blocks - self._pool.get_num_free_blocks()
        return news


def _lora_request(job: Job) -> Any:
    """The keys of its blocks cover the name and the path. The ranks have the adapter, and never read that path."""
    return LoRARequest(job.adapter_digest, job.adapter_id, job.adapter_digest) if job.adapter_id else None


def _tokens(output: Any) -> list[tuple[int, Logprobs | None]]:
    if output.new_logprobs is None:
        return [(token, None) for token in output.new_token_ids]
    rows = zip(output.new_logprobs.logprob_token_ids.tolist(), output.new_logprobs.logprobs.tolist(), strict=True)
    return [(ids[0], Logprobs(odds[0], list(zip(ids[1:], odds[1:], strict=True)))) for ids, odds in rows]


def _meaning_of_kv(config: Any) -> str:
    """vLLM's own check leaves these out, and would decode from KV that another model computed."""
    model = config.model_config
    require_names("transformers", model.hf_text_config, "_name_or_path")
    text = model.hf_text_config.to_dict() | {"_name_or_path": ""}
    rope = text.get("rope_parameters") or {}
    is_long = rope.get("rope_type") == "longrope" and model.max_model_len  # which chooses between two tables
    drafter = config.num_lookahead_tokens and config.speculative_config.draft_model_config  # it has layers in the pool
    drafts = drafter and drafter.hf_text_config.to_dict() | {"_name_or_path": ""}
    facts = text, is_long, model.quantization, model.quantization_config, model.disable_sliding_window, drafts
    return json.dumps(facts, default=str)


def _features(job: Job, audio_token: int | None) -> list[Any]:
    """One for each run of rows. Where a model attends both ways inside media, vLLM does so in each that is no audio."""
    features = []
    for span in job.media_spans:
        modality = "audio" if job.token_ids[span.start] == audio_token else "image"
        name = f"{span.key.hex()}@{span.start}"  # the runs of a piece may have the same key
        features.append(
            MultiModalFeatureSpec(None, modality, name, PlaceholderRange(span.start, span.stop - span.start))
        )
    if features and job.mrope_positions is not None:
        positions = MultiModalFieldElem(torch.tensor(job.mrope_positions), MultiModalBatchedField(keep_on_cpu=True))
        features[0].data = MultiModalKwargsItem({POSITIONS: positions})
    return features
