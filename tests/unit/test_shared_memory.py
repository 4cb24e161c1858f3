import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.kernels.copy import host_copier
from common.rpc.rooms import ArenaHandle, CudaHandle
from common.transfer import segments
from common.transfer.arena import create_arena, map_arena
from common.wire import ShmTensorHandle, Tensor

TENSOR = Tensor("uint8", [2, 2], b"abcd")


def test_a_segment_holds_just_the_bytes_and_its_reader_unlinks_it():
    handle = segments.publish(TENSOR)
    path = Path("/dev/shm", handle.shm_name)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"abcd", 0o600)
    assert segments.take(handle) == TENSOR
    assert not path.exists()


def test_a_sweep_removes_only_what_was_abandoned():
    old, fresh = (Path("/dev/shm", segments.publish(TENSOR).shm_name) for _ in range(2))
    os.utime(old, (0, 0))
    segments.sweep()
    assert (old.exists(), fresh.exists()) == (False, True)
    segments.sweep([os.getpid()])
    assert not fresh.exists()


def test_handles_cannot_name_other_files(tmp_path):
    other = tmp_path / "other"
    other.write_bytes(b"abcd")
    with pytest.raises(ValueError, match="does not name"):
        segments.take(ShmTensorHandle(f"../..{other}", [4], "uint8"))
    with other.open("rb") as file, pytest.raises(OSError, match="does not name"):
        map_arena(ArenaHandle(os.getpid(), file.fileno(), "token"))
    assert other.exists()


@pytest.mark.parametrize("plant", [Path.symlink_to, lambda path, _: os.mkfifo(path)], ids=["link", "pipe"])
def test_what_another_user_could_plant_under_a_segments_name_is_not_read(tmp_path, plant):
    (other := tmp_path / "other").write_bytes(b"abcd")
    plant(path := Path(f"/dev/shm/triptych-1-{os.urandom(8).hex()}"), other)
    with pytest.raises((ValueError, OSError), match=r"does not name|symbolic links"):
        segments.take(ShmTensorHandle(path.name, [4], "uint8"))


@pytest.mark.parametrize(("name", "offset"), [(b"/postgres", 0), (b"/torch_1_2_3", 10**6)])
def test_a_cuda_handle_names_only_a_counter_of_torch(name, offset):
    CudaHandle("gpu", b"", 1, 0, b"/torch_1_2_3", 0, b"", False)
    with pytest.raises(ValueError, match="does not name"):
        CudaHandle("gpu", b"", 1, 0, name, offset, b"", False)


def test_an_arena_is_shared_and_read_only():
    memory, handle = create_arena(4096)
    view = map_arena(handle)
    memory[5] = 42
    assert view[5] == 42 and view.readonly


@given(st.integers(0, 70), st.integers(0, 70), st.sampled_from([0, 1 << 18, 1 << 19]), st.integers(0, 20_000))
def test_the_host_copy_moves_exactly_its_bytes_at_any_alignment(to, start, base, extra):
    size = base + extra
    source = np.random.default_rng(size).integers(1, 256, start + size, np.uint8)[start:]
    target = np.zeros(to + size + 100, np.uint8)
    host_copier()(target[to : to + size], source)
    assert np.array_equal(target, np.pad(source, (to, 100)))
