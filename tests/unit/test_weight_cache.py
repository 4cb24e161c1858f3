import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from common.kernels.native import Kernels
from common.models.weight_cache import mapped_weight_bytes
from support import tiny
from support.engines import load, logits_at


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("common.models.weight_cache.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("common.kernels.store._SLAB_BYTES", 1 << 16)
    monkeypatch.setattr("common.kernels.store._HUGE_PAGE_BYTES", os.sysconf("SC_PAGE_SIZE"))
    return tmp_path / "cache/weights"


def logits(folder, **settings):
    return logits_at(load(folder, **settings), [30, 70])


@pytest.mark.parametrize(("model_type", "quantization"), [("llama", None), ("llama", "int8"), ("phi3", None)])
def test_a_later_load_maps_the_file_and_packs_nothing(tmp_path, cache, monkeypatch, model_type, quantization):
    folder = tiny.save_text_model(tmp_path / "model", model_type)
    expected = logits(folder, quantization=quantization, weight_cache_size=0)
    assert not cache.exists() and torch.equal(logits(folder, quantization=quantization), expected)
    for name in ("_fill", "_fill_int8"):
        monkeypatch.setattr(Kernels, name, lambda *_: pytest.fail("it packed a weight"))
    engine, (file,) = load(folder, quantization=quantization), cache.iterdir()
    assert torch.equal(logits_at(engine, [30, 70]), expected)
    assert str(file) in [each.path for each in psutil.Process().memory_maps()]


def test_nodes_that_start_together_make_one_file(llama, cache, monkeypatch):
    fill, fills = Kernels._fill, []
    monkeypatch.setattr(Kernels, "_fill", lambda *arguments: fills.append(arguments[0]) or fill(*arguments))
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(logits, [llama] * 3))
    assert len(set(fills)) == len(list(cache.iterdir())) == 1 and torch.equal(results[0], results[2])


@pytest.mark.parametrize("damage", [lambda data: data[:-64], lambda data: data[:999] + b"\xff" * 4 + data[1003:]])
def test_a_damaged_file_is_built_again(llama, cache, caplog, damage):
    expected, (file,) = logits(llama), cache.iterdir()
    intact = file.read_bytes()
    assert not file.stat().st_mode & 0o222
    file.chmod(0o600)
    file.write_bytes(damage(intact))
    (cache / "unfinished").write_bytes(b"of a process that was killed")
    assert torch.equal(logits(llama), expected) and "is damaged" in caplog.text
    assert [each.read_bytes() for each in cache.iterdir()] == [intact]


def test_weights_that_were_changed_in_place_are_packed_again(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("common.models.weights._sampled_digest", lambda _: "a sample that misses the change")
    folder = tiny.save_text_model(tmp_path / "model", "llama")
    before, path = logits(folder), folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-30_000:-20_000] = bytes(10_000)
    path.write_bytes(data)
    assert torch.equal(logits(folder), after := logits(folder, weight_cache_size=0)) and not torch.equal(before, after)


OWN_CODE = """
from transformers import Phi3ForCausalLM


class Reordered(Phi3ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self._modules["model"] = self._modules.pop("model")
"""


def test_a_models_own_code_does_not_get_the_file_of_transformers_code(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.save_text_model(tmp_path / "model", "phi3")
    (folder / "own.py").write_text(OWN_CODE)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Reordered"}}))
    assert torch.equal(logits(folder), logits(folder, trust_remote_code=True))


def test_a_file_counts_as_taken_memory_while_any_node_maps_it(llama, cache):
    for _ in ("fills it", "finds it"):
        engine, (file,) = load(llama), cache.iterdir()
        assert mapped_weight_bytes() == file.stat().st_size
        del engine
        gc.collect()
        assert mapped_weight_bytes() == 0


def test_the_longest_unused_file_makes_room(tmp_path, cache):
    folders, files = [tiny.save_text_model(tmp_path / name, "llama") for name in "abc"], []
    for folder in folders[:2]:
        load(folder)
        files += set(cache.iterdir()) - set(files)
        os.utime(files[-1], (len(files),) * 2)
    load(folders[0])
    load(folders[2], weight_cache_size=int(2.5 * files[0].stat().st_size))
    assert [file.exists() for file in files] == [True, False] and len(list(cache.iterdir())) == 2


def test_weights_that_cannot_be_cached_are_served_with_a_fallback(llama, cache):
    engine = load(llama, weight_cache_size=400_000)
    assert "exceed --weight-cache-size" in engine.compute.fallbacks[0] and not list(cache.iterdir())
    cache.rmdir()
    cache.write_text("not a folder")
    other = load(llama)
    assert "could not be cached" in other.compute.fallbacks[0]
    assert torch.equal(logits_at(engine, [70]), logits_at(other, [70]))
