"""A private name that a real dependency has lost fails the start, and the message says what to install."""

import asyncio
import re
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path

import pytest
import torch
import transformers
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from common.config.checkpoint import fetch_checkpoint
from common.device.compute import Compute
from common.errors import StartupError
from common.models.towers import load_parts
from common.models.weights import Weights
from common.private_names import SUPPORTED
from common.rpc.address import reserve_port
from common.rpc.rooms import Transport
from common.telemetry.port import serve_metrics
from common.transfer.nixl_agent import NixlAgent
from common.transfer.transports import Transports
from encode_node.settings import EncodeSettings
from router.server import serve
from router.settings import RouterSettings
from support.cluster import triptych


class Missing:
    """Hides an attribute that is inherited, or set on each instance."""

    def __get__(self, *_):
        raise AttributeError

    def __set__(self, *_):
        pass


@contextmanager
def refused(dependency, name):
    with pytest.raises(StartupError) as caught:
        yield
    assert re.match(rf"{dependency} {re.escape(metadata.version(dependency))} has no \S+\.{name},", str(caught.value))
    assert str(caught.value).endswith(f"pip install '{dependency}{SUPPORTED[dependency]}'")


def test_the_advice_is_what_the_package_requires():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    required = {re.match(r"([\w-]+)([^;]*)", each).groups() for listed in lists for each in listed}
    assert {each for each in required if each[0] in SUPPORTED} == set(SUPPORTED.items())


@pytest.mark.parametrize("name", ["_share_cuda_", "_new_shared_cuda"])
def test_cuda_ipc(name, monkeypatch):
    assert hasattr(torch.UntypedStorage, name)
    monkeypatch.setattr(torch.UntypedStorage, name, Missing())
    with refused("torch", name):
        Transports(Transport.AUTO, "127.0.0.1", torch.device("cuda"))


@pytest.mark.parametrize("name", ["_init_weights", "_attn_implementation", "Idefics3Encoder"])
def test_a_tower(name, tiny_vlm, monkeypatch):
    settings = EncodeSettings(model=str(tiny_vlm), device="cpu", kernels="native")
    checkpoint = fetch_checkpoint(settings, weights=True)
    arguments = checkpoint, Weights(checkpoint, settings.load_format), Compute.choose(settings, checkpoint)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(checkpoint.config)
    tower = model.vision_model
    monkeypatch.setattr(transformers.AutoModel, "from_config", lambda _: model)  # transformers uses these names too
    if name == "_init_weights":
        tower.register_buffer("positions", torch.empty(1, device="meta"), persistent=False)
        monkeypatch.setattr(type(tower), name, Missing())
    elif name == "_attn_implementation":
        monkeypatch.setattr(type(tower.config), name, Missing())
    else:
        name = type(tower.encoder).__name__
        monkeypatch.delattr(import_module(type(tower).__module__), name)
    with refused("transformers", name):
        load_parts(*arguments, "vision_model")


@pytest.mark.parametrize(("owner", "name"), [(uvicorn.Server, "handle_exit"), (HttpToolsProtocol, "cycle")])
def test_the_router(owner, name, tiny_vlm, monkeypatch):
    monkeypatch.setattr(owner, name, Missing(), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # it would outlast the test
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    with refused("uvicorn", name):
        asyncio.run(
            serve(RouterSettings(model=str(tiny_vlm), port=reserve_port(), node=[f"127.0.0.1:{reserve_port()}"]))
        )


def test_the_metrics_port(monkeypatch):
    monkeypatch.delattr(uvicorn.Server, "capture_signals")
    with refused("uvicorn", "capture_signals"):
        asyncio.run(serve_metrics(None, None, None))


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
def test_nixl(monkeypatch):
    monkeypatch.delattr(import_module("nixl").nixlAgentConfig, "pthrDelay")
    with refused("nixl", "pthrDelay"):
        NixlAgent()


@pytest.mark.vllm
def test_a_node_does_not_start_if_vllm_has_lost_a_method_that_we_override(llama):
    python, _, _, *arguments = triptych("decode", "--engine", "vllm", "--model", llama, "--port", reserve_port())
    script = (
        "from vllm.v1.core.sched.scheduler import Scheduler; del Scheduler._handle_blocked_waiting_request;"
        "from triptych.cli import app; app()"
    )
    result = subprocess.run([python, "-c", script, *arguments], capture_output=True, text=True, timeout=240)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(r"error: vllm 0\.\S+ has no Scheduler\._handle_blocked_waiting_request", result.stderr)
