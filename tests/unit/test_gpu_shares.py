from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.engine.vllm.options import ranks_first
from common.errors import StartupError
from common.rpc.protocol import Role
from triptych.gpus import assign_gpus


def first_gpus(gpus, counts, ranks=1):
    assigned = assign_gpus(range(gpus), dict(zip(Role, counts, strict=True)), ranks, 0.9)
    return [[gpu_share.gpu for gpu_share in assigned[role]] for role in Role]


def test_encoders_join_prefill_unless_a_gpu_is_spare():
    assert first_gpus(1, (1, 1, 1)) == [[0], [0], [0]]
    assert first_gpus(2, (1, 1, 1)) == [[0], [0], [1]]
    assert first_gpus(4, (2, 1, 1)) == [[2, 3], [0], [1]]
    assert first_gpus(4, (2, 1, 1), ranks=2) == [[0, 1], [0], [2]]
    with pytest.raises(StartupError, match="there are 1"):
        first_gpus(1, (1, 1, 1), ranks=2)


@given(st.integers(2, 8), st.tuples(st.integers(0, 6), st.integers(1, 6), st.integers(1, 6)), st.integers(1, 2))
def test_no_gpu_is_promised_beyond_the_share(gpus, counts, ranks):
    assigned, promised = assign_gpus(range(gpus), dict(zip(Role, counts, strict=True)), ranks, 0.9), Counter()
    for gpu_share in assigned[Role.PREFILL] + assigned[Role.DECODE]:
        promised.update(dict.fromkeys(range(gpu_share.gpu, gpu_share.gpu + ranks), gpu_share.share))
    assert max(promised) < gpus and max(promised.values()) < 0.91
    assert all(promised[gpu_share.gpu] < 0.8 for gpu_share in assigned[Role.ENCODE])


def test_vllm_ranks_get_their_gpus_and_still_see_the_others():
    assert ranks_first("4,5,GPU-a,GPU-b", 2, 2) == "GPU-a,GPU-b,4,5"
    with pytest.raises(StartupError, match="there are 3"):
        ranks_first("0,1,2", 2, 2)
