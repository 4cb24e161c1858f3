"""Files that a node finds on its disk, when they are not what it left there."""

import subprocess
import sys

import torch
from safetensors.torch import save_file

from common.config.checkpoint import Checkpoint
from common.config.settings import LoadFormat
from common.identity import ModelId
from common.models.weights import Weights


def test_a_cached_library_that_was_cut_short_is_built_again(tmp_path, monkeypatch):
    def load():
        code = "from common.kernels.build import load_library; load_library('copy.c').stream_copy"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not load()
    (library,) = tmp_path.glob("triptych/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert "is damaged" in load() and not load()


def test_the_digest_of_weights_sees_one_changed_value_of_a_small_tensor(tmp_path):
    def digest():
        save_file(tensors, tmp_path / "model.safetensors")
        return Weights(Checkpoint(ModelId("m", "1"), tmp_path, "llama"), LoadFormat.AUTO).digest

    tensors = {"a": torch.zeros(3_000_000), "norm": torch.ones(8192), "z": torch.zeros(3_000_000)}
    before = digest()
    assert digest() == before
    tensors["norm"][5000] = 2
    assert digest() != before
