"""`triptych status` and `triptych chat`."""

import json
import os
import pty
import signal
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

from common.rpc.address import reserve_port
from support.clips import moving, video, video_part
from support.cluster import triptych
from support.documents import document_part, numbered
from support.media import picture, user
from support.terminal import run
from triptych.terminal.remote import printable

GREEDY = ["--temperature", 0, "--max-tokens", 8]
pytestmark = pytest.mark.parametrize("engine", ["torch"], indirect=True)


def answer(cluster, messages):
    return cluster.chat(messages, 8)["choices"][0]["message"]["content"]


def shown(text):
    return printable(text).lstrip()


def test_status_lists_the_fleet(cluster):
    result = run(cluster, "status")
    assert result.exit_code == 0 and result.stdout.startswith(f"Ready\n{cluster.model}@")
    rows = [line.split()[:3] for line in result.stdout.splitlines()[4:7]]
    assert rows == [
        [(node := cluster.node(role))["id"], node["address"], "ready"] for role in ("encode", "prefill", "decode")
    ]
    assert len(json.loads(run(cluster, "status", "--json").stdout)["nodes"]) == 3
    for url, cause in {f"http://127.0.0.1:{reserve_port()}": "refused", "localhost:1": "http://"}.items():
        result = run(SimpleNamespace(url=url), "status")
        assert result.exit_code == 1 and cause in result.stderr


def test_watch_goes_on_until_ctrl_c_and_adds_rates(cluster):
    command = triptych("status", "--watch", "--url", cluster.url)
    as_in_foreground = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_foreground) as watch:
        rows = (line.split() for line in watch.stdout if line.startswith("decode-"))
        assert (next(rows)[-1], next(rows)[-2:]) == ("-", ["0.0", "tok/s"])
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0


def test_chat_gives_the_apis_answer(cluster, tmp_path):
    picture(710).save(image := tmp_path / "a photo", "PNG")
    (clip := tmp_path / "clip.mp4").write_bytes(video(moving(4)))
    expected = answer(cluster, user(picture(710), video_part(clip.read_bytes()), "Wie spät?"))
    result = run(cluster, "chat", "Wie spät?", "--image", image, "--video", clip, *GREEDY)
    assert result.stdout == shown(expected) + "\n" and "--max-tokens" in result.stderr
    piped = run(cluster, "chat", "--image", image, "--video", clip, *GREEDY, input="Wie spät?\r\n".encode("utf-8-sig"))
    assert piped.stdout == result.stdout
    both = run(cluster, "chat", "Sum up.", *GREEDY, input="A report.\n")
    assert both.stdout == shown(answer(cluster, user("A report.\n\nSum up."))) + "\n"


def test_chat_takes_a_pdf(cluster, tmp_path):
    (report := tmp_path / "report.pdf").write_bytes(numbered(2, "Part"))
    expected = answer(cluster, user(document_part(report.read_bytes()), "Sum up."))
    assert run(cluster, "chat", "Sum up.", "--file", report, *GREEDY).stdout == shown(expected) + "\n"


def test_chat_names_what_is_wrong(cluster, tmp_path):
    (text := tmp_path / "notes.png").write_text("no picture")
    cases = {
        "No such file": ["--image", tmp_path / "absent"],
        "content[0]": ["--image", text],
        "not served": ["--model", "x"],
    }
    for cause, flags in cases.items():
        result = run(cluster, "chat", "Hi", *flags)
        assert (result.exit_code, result.stdout) == (1, "") and cause in result.stderr


def test_a_conversation_remembers_its_turns(cluster, tmp_path):
    picture(711).save(image := tmp_path / "a photo.png")
    first = answer(cluster, user(picture(711), "One"))
    second = answer(
        cluster, [*user(picture(711), "One"), {"role": "assistant", "content": first.strip()}, *user("Two")]
    )
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"/image /absent\n/help\n/image '{image}'\nOne\nTwo\n/reset\nTwo\n\x04".encode())
    result = subprocess.run(
        triptych("chat", "--url", cluster.url, *GREEDY), stdin=terminal, capture_output=True, text=True
    )
    os.close(keyboard), os.close(terminal)
    afresh = answer(cluster, user("Two"))
    assert result.stdout == f"> > > > {shown(first)}\n> {shown(second)}\n> > {shown(afresh)}\n> \n"
    assert result.returncode == 0 and "No such file" in result.stderr
