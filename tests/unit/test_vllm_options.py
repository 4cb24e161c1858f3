"""What vLLM makes of a node's settings, with no weights loaded."""

import json
import subprocess

import pytest

from support import families
from support.cluster import triptych

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    model, toolkits = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("toolkits")
    families.save_qwen3_vl(model)
    for name, release in (("old", "11.8"), ("fitting", "13.0")):
        (nvcc := toolkits / name / "bin/nvcc").parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'")
        nvcc.chmod(0o755)
    script = families.__file__.replace("families.py", "vllm_configs.py")
    subprocess.run([triptych("vllm")[0], "-P", script, model, toolkits, out := toolkits / "out.json"], check=True)
    return json.loads(out.read_text())


def test_nodes_whose_graphs_differ_have_different_keys_in_vllms_cache(results):
    keys = dict(results["keys"])
    assert keys.pop("again") == keys["prefill"] and len(set(keys.values())) == len(keys)


@pytest.mark.parametrize(("toolkit", "cause"), [("none", "there is no nvcc"), ("old", "not of torch's CUDA version")])
def test_without_nvcc_nothing_that_needs_it_is_chosen(results, toolkit, cause):
    outcome = results[toolkit]
    assert (outcome["switches"], outcome["gdn"], outcome["hides"]) == ([False] * 3, "triton", True)
    assert cause in outcome["fallbacks"][0]


def test_with_nvcc_vllm_keeps_its_defaults(results):
    assert results["fitting"] == {"switches": [True] * 3, "gdn": None, "hides": False, "fallbacks": []}


def test_what_the_operator_names_stays(results):
    assert results["sampler"]["switches"] == [True, False, False]
    assert not results["sampler"]["hides"] and not results["backend"]["hides"]
