from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from common.engine.vllm.options import ranks_first
from common.errors import StartupError
from common.rpc.protocol import Role
from triptych.gpus import assign_gpus


def first_gpus(gpus, counts, ranks=1):
    by_role = dict(zip(Role, counts, strict=False))
    assigned = assign_gpus(range(gpus), by_role, ranks, 0.9)
    return [[each.gpu for each in assigned[role]] for role in by_role]


def test_encoders_join_prefill_unless_a_gpu_is_spare():
    assert first_gpus(1, (1, 1, 1)) == [[0], [0], [0]]
    assert first_gpus(2, (1, 1, 1)) == [[0], [0], [1]]
    assert first_gpus(4, (2, 1, 1)) == [[2, 3], [0], [1]]
    assert first_gpus(4, (2, 1, 1), ranks=2) == [[0, 1], [0], [2]]
    assert first_gpus(2, (2, 0, 0, 2)) == [[0, 1], [], [], [0, 1]]
    assert first_gpus(3, (1, 1, 1, 1)) == [[0], [0], [2], [1]]
    with pytest.raises(StartupError, match="there are 1"):
        first_gpus(1, (1, 1, 1), ranks=2)


@given(st.integers(2, 8), st.tuples(st.integers(0, 6), *[st.integers(0, 6)] * 3), st.integers(1, 2))
def test_no_gpu_is_promised_beyond_the_share(gpus, counts, ranks):
    assume(counts[3] or (counts[1] and counts[2]))
    assigned, promised = assign_gpus(range(gpus), dict(zip(Role, counts, strict=True)), ranks, 0.9), Counter()
    for each in assigned[Role.PREFILL] + assigned[Role.DECODE] + assigned[Role.WORKER]:
        promised.update(dict.fromkeys(range(each.gpu, each.gpu + ranks), each.share))
    assert max(promised) < gpus and max(promised.values()) < 0.91
    assert all(promised[each.gpu] < 0.8 for each in assigned[Role.ENCODE])


def test_vllm_ranks_get_their_gpus_and_still_see_the_others():
    assert ranks_first("4,5,GPU-a,GPU-b", 2, 2) == "GPU-a,GPU-b,4,5"
    with pytest.raises(StartupError, match="there are 3"):
        ranks_first("0,1,2", 2, 2)
