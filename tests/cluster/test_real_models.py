"""Published weights, through `triptych up`."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pypdfium2
import pytest
from PIL import Image

from support import clips, tiny
from support.cluster import Cluster, eventually, is_gone
from support.documents import document_part, pdf, text
from support.media import user
from support.reference import Reference
from support.terminal import run
from triptych.bench.inputs import sample_photographs

PHOTOS = {path.stem: Image.open(path).convert("RGB") for path in sample_photographs()}
FIVE_TILES = {"size": {"longest_edge": 1024}}

pytestmark = pytest.mark.slow


class TestTheDefaultModel:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with Cluster(tiny.SMOLVLM2) as cluster:
            cluster.up("--device", "cpu", process_group=0)
            yield cluster

    def test_it_describes_a_photograph_and_prefills_while_it_encodes(self, cluster):
        def describe():
            stream = cluster.openai.chat.completions.create(
                model=cluster.model,
                messages=user(PHOTOS["chelsea"], "What animal is this?"),
                temperature=0,
                max_tokens=24,
                stream=True,
                extra_body={"mm_processor_kwargs": FIVE_TILES},
            )
            return "".join(chunk.choices[0].delta.content for chunk in stream)

        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(describe)
            eventually(lambda: cluster.count("prefill", "tokens_computed") > 64)  # a whole tile's rows
            assert cluster.count("encode", "pieces_encoded") < 5
            assert "cat" in answer.result().lower()
        cluster.settle()
        assert cluster.count("encode", "pieces_encoded") == 5

    def test_it_describes_a_clip(self, cluster):
        cat = np.asarray(PHOTOS["chelsea"])
        pan = clips.video((cat[:, step : step + 360] for step in range(0, 90, 2)), fps=15)
        completion = cluster.openai.chat.completions.create(
            model=cluster.model,
            messages=user(clips.video_part(pan), "What animal is in this video?"),
            temperature=0,
            max_tokens=24,
        )
        assert "cat" in completion.choices[0].message.content.lower()
        cluster.settle()

    def test_a_cancel_takes_effect_between_pieces(self, cluster):
        before = cluster.count("encode", "pieces_encoded")
        with cluster.abandoned(user(PHOTOS["coffee"])):
            eventually(lambda: cluster.nodes("encode")[0]["running"])
        cluster.settle()
        assert cluster.count("encode", "pieces_encoded") - before < 13

    def test_ctrl_c_in_mid_request_leaves_nothing_behind(self, cluster):
        (launcher,) = cluster.processes
        children = psutil.Process(launcher.pid).children(recursive=True)
        with cluster.abandoned(user(PHOTOS["rocket"])):
            eventually(lambda: cluster.nodes("encode")[0]["running"])
            os.killpg(launcher.pid, signal.SIGINT)
            assert launcher.wait(30) == 0
        assert len(children) >= 5
        eventually(lambda: all(map(is_gone, children)), timeout_s=5)
        assert not list(Path("/dev/shm").glob("triptych-*"))
        assert "Traceback" not in cluster.log()


@pytest.fixture(scope="module")
def smolvlm():
    return Reference(tiny.SMOLVLM)


@pytest.mark.parametrize("family", ["auto", "general"])
def test_smolvlm_equals_the_reference(smolvlm, family):
    whole = {"do_image_splitting": False}
    with Cluster(tiny.SMOLVLM) as cluster:
        cluster.up("--dtype", "float32", "--device", "cpu", "--family", family, forked=True)
        for messages, kwargs in (
            (user("Name three rivers."), {}),
            (user(PHOTOS["astronaut"].crop((0, 0, 512, 240)), "Describe this."), FIVE_TILES),
            (user(PHOTOS["coffee"], "and", PHOTOS["rocket"], "What differs?"), whole),
        ):
            completion = cluster.chat(messages, 24, mm_processor_kwargs=kwargs)
            smolvlm.check(completion, messages, 24, mm_processor_kwargs=kwargs)


def test_gpt2_which_has_no_chat_template_passes_the_check():
    with Cluster("distilbert/distilgpt2") as cluster:
        cluster.up("--dtype", "float32", "--device", "cpu", "--workers", 1, forked=True)
        assert "24 tokens equal" in run(cluster, "check", cluster.model).stdout


def test_a_pdf_on_granite_docling_equals_the_reference():
    data = pdf(text("Annual report", 20, 200, 30) + text("Sales rose in every region.", 20, 160), size=(512, 256))
    page, question = pypdfium2.PdfDocument(data)[0].render(scale=2).to_pil(), "Convert this page to docling."
    with Cluster(tiny.GRANITE_DOCLING) as cluster:
        cluster.start_roles([(role, "--dtype", "float32", "--device", "cpu") for role in ("encode", "worker")])
        completion = cluster.chat(user(document_part(data), question), 48, mm_processor_kwargs=FIVE_TILES)
    Reference(cluster.model).check(completion, user(page, question), 48, mm_processor_kwargs=FIVE_TILES)
    assert "Sales rose in every region." in completion["choices"][0]["message"]["content"]


def test_a_clip_on_smolvlm2_equals_the_reference():
    cat = np.asarray(PHOTOS["chelsea"])
    messages = user(clips.video_part(clips.video(cat[:, step : step + 360] for step in range(20))), "Describe this.")
    common = ["--dtype", "float32", "--device", "cpu"]
    with Cluster(tiny.SMOLVLM2) as cluster:
        cluster.start_roles([(role, *common) for role in ("encode", "prefill", "decode")])
        Reference(tiny.SMOLVLM2).check(cluster.chat(messages, 24), messages, 24)


class TestATextModelFromTheWheel:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("installed")
        install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, Path(__file__).parents[2]]
        subprocess.run([sys.executable, "-m", *install], check=True)
        environment = os.environ | {"PYTHONPATH": str(folder), "TRIPTYCH_API_KEY": "secret"}
        with Cluster(tiny.by_file(tiny.SMOLLM2), api_key="secret") as cluster:
            cluster.up("--dtype", "float32", "--device", "cpu", "--kernels", "native", cwd=folder, env=environment)
            yield cluster

    def test_it_equals_the_reference(self, cluster):
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "What is the capital of France?"},
        ]
        completion = cluster.chat(messages, 60)
        Reference(cluster.model).check(completion, messages, 60)
        assert completion["choices"][0]["finish_reason"] == "stop"

    def test_it_has_no_encoder_and_refuses_images(self, cluster):
        assert cluster.nodes("encode") == []
        assert "takes only text" in cluster.post(user(PHOTOS["coffee"])).json()["error"]["message"]

    def test_the_key_guards_all_but_the_probes(self, cluster):
        statuses = [httpx.get(cluster.url + path).status_code for path in ("/ready", "/v1/fleet", "/v1/models")]
        assert statuses == [200, 401, 401]
        assert (
            httpx.post(f"{cluster.url}/v1/chat/completions", headers={"Authorization": "Bearer x"}).status_code == 401
        )

    def test_its_nodes_are_forks_that_show_their_roles_and_lack_the_key(self, cluster):
        for node in cluster.nodes():
            process = psutil.Process(node["pid"])
            assert process.cmdline()[3:5] == ["triptych", node["role"]] and "secret" not in process.environ().values()
            assert process.memory_full_info().pss < 0.8 * process.memory_info().rss
        assert "fork server" not in cluster.log()

    def test_children_end_when_the_launcher_is_killed(self, cluster):
        children = psutil.Process(cluster.processes[0].pid).children()
        cluster.processes[0].kill()
        assert len(children) == 4  # with the fork server
        eventually(lambda: all(map(is_gone, children)))
