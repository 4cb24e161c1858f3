"""Agent frameworks with their defaults, and nothing changed but the base URL."""

import os
import subprocess
from pathlib import Path

import pytest

from support import clips, tiny, tools
from support.cluster import Cluster
from support.media import picture

pytestmark = pytest.mark.frameworks
PYTHON = Path(__file__).parents[2] / ".venv-frameworks/bin/python"
STAY_LOCAL = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
STAY_LOCAL |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}


def run(cluster, program, *arguments):
    urls = {"OPENAI_BASE_URL": f"{cluster.url}/v1", "ANTHROPIC_BASE_URL": cluster.url}
    environment = os.environ | STAY_LOCAL | urls | {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"}
    command = [PYTHON, Path(__file__).with_name("programs.py"), program, cluster.model, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Cluster(tools.save_agent(tmp_path_factory.mktemp("agent")), api_key="key") as cluster:
        cluster.up("--workers", 1, "--device", "cpu", "--api-key", "key", forked=True)
        yield cluster


@pytest.fixture(scope="module")
def smolvlm():
    with Cluster(tiny.SMOLVLM) as cluster:
        cluster.up("--workers", 1, "--device", "cpu", forked=True)
        yield cluster


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "agents_sdk", "litellm", "strands"])
def test_an_agent_calls_a_tool_and_answers_from_its_result(agent, framework):
    """Each program goes through every API that its framework has, whole and streamed."""
    lines = run(agent, framework)
    assert lines and lines == [f"weather {tools.ARGUMENTS['city']} 2", tools.ANSWER] * (len(lines) // 2)


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "agents_sdk"])
def test_a_published_model_fills_in_a_schema_about_a_picture(smolvlm, framework, tmp_path):
    picture(1).save(path := tmp_path / "picture.png")
    assert run(smolvlm, f"{framework}_schema", path) in (["True"], ["False"])


def test_litellm_knows_a_prompt_that_is_too_long(agent):
    assert run(agent, "litellm_overflow") == ["ContextWindowExceededError"] * 2


def test_litellm_transcribes(tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(clips.espeak("The weather is good today."))
    with Cluster(tiny.WHISPER) as cluster:
        cluster.up("--workers", 1, "--device", "cpu", forked=True)
        create = cluster.openai.audio.transcriptions.create
        heard = create(model=cluster.model, file=path, response_format="verbose_json").text  # as LiteLLM asks
        assert "good today" in heard and run(cluster, "litellm_transcription", path)[0] == heard
