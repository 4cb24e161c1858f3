import pytest
from hypothesis import settings

from support.devices import import_kernel

import_kernel()  # before transformers imports Triton

from support import tiny  # noqa: E402
from support.reference import Reference  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return tiny.save_vlm(tmp_path_factory.mktemp("tiny-vlm"))


@pytest.fixture(scope="session")
def reference(tiny_vlm):
    return Reference(tiny_vlm)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("llama"), "llama")


def pytest_terminal_summary(terminalreporter):
    if Reference.compared:
        terminalreporter.write_line(
            f"{Reference.compared} answers were compared with transformers; {Reference.near_ties} parted at a near tie"
        )
