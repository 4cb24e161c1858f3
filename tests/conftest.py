"""torch and transformers are imported late here, because the controller of parallel workers needs neither."""

import gc
import sys
from collections import Counter

import pytest
from hypothesis import settings

from support import parallel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_comparisons = Counter()


def pytest_configure(config):
    config.pluginmanager.register(parallel)
    if hasattr(config, "workerinput"):
        parallel.set_up_worker()


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    gc.disable()  # the imports leave many objects, which each full collection would walk
    if not session.config.pluginmanager.has_plugin("dsession"):
        from support.devices import import_kernel

        import_kernel()  # before transformers imports Triton
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    from support import tiny

    return tiny.save_vlm(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def reference(tiny_vlm):
    from support.reference import Reference

    return Reference(tiny_vlm)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from support import tiny

    return tiny.save_text_model(tmp_path_factory.mktemp("llama"), "llama")


def pytest_sessionfinish(session):
    if module := sys.modules.get("support.reference"):
        _comparisons.update(compared=module.Reference.compared, near_ties=module.Reference.near_ties)
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["comparisons"] = dict(_comparisons)


def pytest_testnodedown(node):
    _comparisons.update(getattr(node, "workeroutput", {}).get("comparisons", {}))  # a crashed worker has none


def pytest_terminal_summary(terminalreporter):
    if compared := _comparisons["compared"]:
        terminalreporter.write_line(
            f"{compared} answers were compared with transformers; {_comparisons['near_ties']} parted at a near tie"
        )
