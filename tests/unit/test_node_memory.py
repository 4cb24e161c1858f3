"""How a node sizes its pools, and what it says when memory runs out."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from common.config.settings import EngineName
from common.device.memory import explaining_out_of_memory, room_bytes
from common.device.sizing import Pools, sampling_bytes
from common.engine.sampling.sampler import COSTLIEST_SAMPLING, Sampler
from common.engine.sampling.scorer import Scorer
from common.errors import StartupError
from common.models.lean_vision import LeanVision
from common.scheduling.blocks import ROWS_PER_PAGE, embedding_pages
from support.published import GIB, checkpoint_of, qwen3_vl
from triptych.measure import measure_footprint


def test_the_room_is_bounded_by_the_share_and_by_what_is_free():
    sizes = {"total": 80 * GIB, "share": 0.5, "held": 16 * GIB, "step": 2 * GIB}
    assert [room_bytes(free=free * GIB, **sizes) // GIB for free in (60, 10, 3)] == [20, 6, 0]


@settings(derandomize=True)
@given(st.lists(st.integers(64, 16_384), min_size=1, max_size=256), st.booleans())
def test_the_default_pool_takes_whatever_pictures_fit_the_context(pictures, is_on_gpu):
    row_bytes, context = 32 << 10, sum(pictures)
    pool_bytes = Pools(row_bytes, None, is_on_gpu).embedding_bytes(context, context)
    assert sum(map(embedding_pages, pictures)) <= pool_bytes // (ROWS_PER_PAGE * row_bytes)


def test_kv_leaves_room_for_the_embeddings_of_its_longest_prompt():
    pools, token_bytes = Pools(32 << 10, None), 144 << 10
    for room in (GIB, 20 * GIB, 60 * GIB):
        tokens = pools.kv_tokens(room, token_bytes, 262_144)
        assert 0 <= room - tokens * token_bytes - pools.embedding_bytes(min(tokens, 262_144), tokens) < 2 << 20
    assert Pools(0, GIB).kv_tokens(GIB, 1 << 10, 100) == 1 << 20  # a decode node has no pool
    assert Pools(1, GIB).kv_tokens(GIB, 1 << 10, 100) == 0


def test_running_out_of_memory_is_explained_and_other_errors_are_not():
    for error in (torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")):
        with pytest.raises(StartupError, match="lower --max-batch"), explaining_out_of_memory():
            raise error
    with pytest.raises(RuntimeError, match="shapes"), explaining_out_of_memory():
        raise RuntimeError("shapes differ")


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self._alive, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        def storages(values):
            return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]

        result = operator(*arguments, **(named or {}))
        given = {each.data_ptr() for each in storages((arguments, named))}
        for storage in storages(result):
            if (address := storage.data_ptr()) not in given and address not in self._alive:
                self._alive[address] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, address)
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


@pytest.mark.parametrize("family", ["qwen3_vl", "general"])
def test_the_estimate_of_a_towers_activations_is_close_to_its_real_ones(family, tmp_path, monkeypatch):
    """The published tower's proportions, at a quarter of its width and with four layers."""
    monkeypatch.setattr("common.models.lean_vision._LEAST_PART_ROWS", 16)
    config = qwen3_vl("8B")
    config.text_config.update({"hidden_size": 1024, "num_hidden_layers": 1})
    narrow = {"hidden_size": 288, "intermediate_size": 1076, "out_hidden_size": 1024, "num_heads": 4, "patch_size": 8}
    config.vision_config.update(narrow | {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]})
    checkpoint = checkpoint_of(config, tmp_path, **({"family": family} if family == "general" else {}))
    estimate = measure_footprint(checkpoint, torch.bfloat16, EngineName.TORCH).tower.activations_per_row
    tower = Qwen3VLVisionModel._from_config(config.vision_config, dtype=torch.bfloat16, attn_implementation="sdpa")
    tower = tower if family == "general" else LeanVision(tower)
    with torch.no_grad(), PeakBytes() as memory:
        tower(torch.zeros(64, 6 * 8 * 8, dtype=torch.bfloat16), grid_thw=torch.tensor([[1, 8, 8]]))
    assert memory.peak / 16 == pytest.approx(estimate, rel=0.05)


def test_the_estimate_of_the_samplers_memory_is_close_to_its_real_one(monkeypatch):
    """A batch that is sorted in ten parts, as one of 256 is with Qwen's vocabulary."""
    rows, vocabulary = 80, 5000
    for module in ("common.device.sizing", "common.engine.sampling.draws"):
        monkeypatch.setattr(f"{module}.SORTED_LOGITS", 8 * vocabulary)
    due, scorer = [(Sampler(COSTLIEST_SAMPLING, 1), [0]) for _ in range(rows)], Scorer()
    scorer.score(torch.zeros(rows, vocabulary), due)  # which makes the table of counts
    with PeakBytes() as memory:
        scorer.score(torch.randn(rows, vocabulary), due)
    assert memory.peak == pytest.approx(sampling_bytes(rows * vocabulary), rel=0.05)
