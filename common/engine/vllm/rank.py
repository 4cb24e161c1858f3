"""What runs inside each of vLLM's workers: it fits the model to embeddings and positions that come from outside."""

import os
import signal
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata
from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import derive_mamba_conv_split
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec
from vllm.v1.sample import sampler

from common.device.compute import use_threads
from common.device.memory import ADVICE, measure_room_bytes
from common.device.sizing import VLLM_BYTES, Pools
from common.engine.grammar import GrammarKey, Grammars
from common.engine.sampling.sampler import COSTLIEST_SAMPLING, Sampler
from common.engine.sampling.scorer import Scorer
from common.engine.vllm.compiler import BackgroundCompiler
from common.engine.vllm.job import Rows
from common.engine.vllm.private_names import check_deepstack, check_worker
from common.engine.vllm.rank_adapters import add_adapter
from common.engine.vllm.rank_inbox import RankInbox
from common.engine.vllm.rank_messages import RankSetup
from common.engine.vllm.sampling import ExactSampling
from common.transfer.nixl_agent import calm_other_agents
from common.transfer.ucx import UcxPatch, survive_dead_readers

POSITIONS = "triptych_positions"


@dataclass
class Embeddings(ECConnectorMetadata):
    """Where the rows of each run that a step uses lie."""

    by_key: dict[str, Rows] = field(default_factory=dict)


class EmbeddingConnector(ECConnectorBase):
    """Lends a step the embeddings in this rank's pool. The scheduler's half has nothing to do."""

    inbox: ClassVar[RankInbox]

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **_: Any) -> None:
        encoder_cache.clear()
        for key, (pages, rows) in self._get_connector_metadata().by_key.items():
            views = [view for _, view in self.inbox.pool.views(pages, rows)]
            encoder_cache[key] = views[0] if len(views) == 1 else torch.cat(views)

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **_: Any) -> None:
        pass

    def has_cache_item(self, identifier: str) -> bool:
        return False

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        pass

    def build_connector_meta(self, scheduler_output: Any) -> Embeddings:
        return Embeddings()


class RankExtension:
    """vLLM mixes this into its worker class."""

    def triptych_prepare(self: Any, pools: Pools) -> UcxPatch:
        """Runs after the weights are loaded, and before anything is compiled or the KV pool is sized."""
        check_worker(self)
        # It ranks the chosen token, which we do not report, and compiling it at first use stalls every stream.
        sampler.batched_count_greater_than = lambda logprobs, _: logprobs.new_zeros(len(logprobs), dtype=torch.int64)
        calm_other_agents()
        ucx_patch = survive_dead_readers()
        if self.parallel_config.world_size > 1:
            _make_killable()
        base_worker.compute_nixl_compatibility_hash = _hash_without_path
        self.determine_available_memory = partial(_size_pool, self, pools, self.determine_available_memory)
        if self.device.type == "cpu":
            _custom_ops.rotary_embedding = partial(_rotate_flat, _custom_ops.rotary_embedding)
        if self.speculative_config:
            ExactSampling(self.vllm_config, self.device).join_speculation(self.model_runner)
        model = self.get_model()
        if hasattr(model, "get_mrope_input_positions"):
            model.get_mrope_input_positions = _given_positions
        if width := pools.row_bytes // self.model_config.dtype.itemsize:
            _restore_deepstack(model, width, self.vllm_config, self.device)
        return ucx_patch

    def triptych_open_inbox(self: Any, setup: bytes) -> None:
        """Runs last, because the embedding pool follows the context that the KV pool has come to hold."""
        rank = msgspec.msgpack.decode(setup, type=RankSetup)
        EmbeddingConnector.inbox = RankInbox(rank, self.model_config.dtype, self.device)

    def triptych_settle_handoff(self: Any) -> bool:
        """Whether NixlConnector can move all that the layers keep. If not, it would fail the start, and is left out."""
        states = [spec for spec in self.get_kv_cache_spec().values() if isinstance(spec, MambaSpec)]
        for spec in [spec for spec in states if not spec.tp_replicated] or states:  # it moves those beside others
            try:
                derive_mamba_conv_split(spec, self.parallel_config.tensor_parallel_size)
            except NotImplementedError:
                self.vllm_config.kv_transfer_config = None
                return False
        return True

    def triptych_index_vocabulary(self: Any, stop_tokens: frozenset[int]) -> None:
        model = self.model_config
        ExactSampling.grammars = Grammars(Path(model.model), model.get_vocab_size(), stop_tokens)
        self.triptych_compiler = BackgroundCompiler(ExactSampling.grammars)

    def triptych_limit_adapters(self: Any, slots: int) -> None:
        """Use only so many of the slots that the layers were made with."""
        self.lora_config.max_loras = slots

    def triptych_add_adapter(self: Any, id_: int, folder: str) -> str | None:
        return add_adapter(self.model_runner, id_, folder)

    def triptych_use_threads(self: Any, threads: int) -> None:
        use_threads(threads)

    def triptych_compile(self: Any, keys: list[GrammarKey]) -> list[bool]:
        return list(self.triptych_compiler.poll(keys))


def _make_killable() -> None:
    """vLLM's orderly end of a rank takes many seconds. Only the names of its CPU ranks' memory would outlast it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if group := os.environ.get("VLLM_DIST_IDENT"):
        for path in Path("/dev/shm").glob(f"{group}-*-cpushm_*"):  # all ranks have mapped these by now
            path.unlink(missing_ok=True)


def _hash_without_path(config: Any, *arguments: Any, **options: Any) -> Any:
    """Hosts may keep one model in different folders. Routers compare its name, revision and weights."""
    config = copy(config)
    config.model_config = copy(config.model_config)
    config.model_config.model = ""
    return metadata.compute_nixl_compatibility_hash(config, *arguments, **options)


def _size_pool(worker: Any, pools: Pools, vllm_size: Callable[[], int]) -> int:
    """vLLM measures the whole GPU, and would take what a neighbour loads meanwhile for its own use."""
    if (cache := worker.cache_config).kv_cache_memory_bytes is None:
        with set_current_vllm_config(worker.vllm_config):
            room = measure_room_bytes(worker.device, cache.gpu_memory_utilization, partial(_largest_step, worker))
            token_bytes = least_token_bytes(worker.get_kv_cache_spec().values())
        tokens = pools.kv_tokens(room - VLLM_BYTES, token_bytes, worker.model_config.max_model_len)
        if not tokens:
            raise ValueError(f"--gpu-memory-share leaves no room for KV beside the weights. {ADVICE}")
        cache.kv_cache_memory_bytes = tokens * token_bytes
    return vllm_size()


def _largest_step(worker: Any) -> None:
    """vLLM's own run has no penalties, and does not reach our sampler."""
    worker.model_runner.profile_run()
    rows = worker.scheduler_config.max_num_seqs * (1 + worker.vllm_config.num_speculative_tokens)
    logits = torch.zeros(rows, worker.model_config.get_vocab_size(), dtype=torch.float32, device=worker.device)
    Scorer(uses_triton=logits.is_cuda).score(logits, [(Sampler(COSTLIEST_SAMPLING, 1), [0]) for _ in range(rows)])


def least_token_bytes(specs: Iterable[Any]) -> int:
    """What each further token of a long sequence takes. Windows and recurrent states do not grow with it."""
    return sum(spec.page_size_bytes // spec.block_size for spec in specs if isinstance(spec, FullAttentionSpec)) or 1


def _rotate_flat(
    kernel: Callable[..., None], positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None, *rest: Any
) -> None:
    """Given [tokens, heads, size], as by LFM2, vLLM's CPU kernel would take each head for a token."""
    if query.ndim == positions.ndim + 1:
        return kernel(positions, query, key, *rest)
    rotated = [each if each is None else each.flatten(positions.ndim).clone() for each in (query, key)]
    kernel(positions, *rotated, *rest)
    for target, source in zip((query, key), rotated, strict=True):
        if target is not None and source is not None:
            target.copy_(source.view_as(target))
    return None


def _given_positions(tokens: list[int], features: list[Any]) -> tuple[torch.Tensor, int]:
    """The router's. vLLM would derive its own from whole images and videos, which it does not get."""
    positions = features[0].data[POSITIONS].data if features else torch.arange(len(tokens)).expand(3, -1)
    return positions, int(positions.max()) + 1 - len(tokens)


def _restore_deepstack(model: Any, width: int, config: Any, device: torch.device) -> None:
    """A Qwen3-VL that has no tower switches deepstack off, though the levels come with our embeddings."""
    hidden = config.model_config.get_hidden_size()
    if levels := width // hidden - 1:
        check_deepstack(model)
        model.use_deepstack, model.deepstack_num_level, model.multiscale_dim = True, levels, levels * hidden
        shape = config.scheduler_config.max_num_batched_tokens, hidden
        dtype = config.model_config.dtype
        model.deepstack_input_embeds = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(levels)]
        model.deepstack_input_embeds_num_tokens = 0
