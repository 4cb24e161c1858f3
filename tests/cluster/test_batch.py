"""`triptych batch`, as a process of its own."""

import json
import os
import signal
import subprocess

import pytest

from support.cluster import eventually, frozen, triptych
from support.documents import numbered
from support.media import picture, saved, user
from support.telemetry import Scrape

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("engine", ["torch"], indirect=True)]


def command(cluster, source, output, *flags):
    return triptych("batch", "--url", cluster.url, "-i", source, "-o", output, *flags)


def batch(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True)


def line(cluster, custom_id, text, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions"}
    return json.dumps(request | {"body": cluster.body(user(text), 8, **fields)}, ensure_ascii=False)


def results(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bad_line_fails_alone_and_is_sent_again_once_it_is_mended(cluster, tmp_path, encoding):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        line(cluster, "é", "Café\u2028?"),
        "",
        "{",
        line(cluster, "é", "Again"),
        line(cluster, "cold", "?", top_p=9),
    ]
    source.write_bytes("\r\n".join(lines).encode(encoding))
    before = Scrape(cluster.http.get("/metrics")).total("time_to_first_token_seconds_count", priority="background")
    first = batch(cluster, source, output)
    assert first.returncode == 1 and "1 of 4 succeeded" in first.stderr
    good, *bad = sorted(results(output), key=lambda each: (each["error"] or {}).get("message", ""))
    assert good["response"]["body"]["choices"][0]["token_ids"] == cluster.tokens(user("Café\u2028?"), 8)
    assert [(each["custom_id"], each["error"]["message"][:6]) for each in bad] == [
        (None, "line 3"),
        (None, "line 4"),
        ("cold", "top_p:"),
    ]
    assert cluster.metric("time_to_first_token_seconds_count", priority="background") == before + 1
    source.write_bytes("\r\n".join([lines[0], line(cluster, "cold", "?")]).encode(encoding))
    assert batch(cluster, source, output).returncode == 0
    assert results(output)[0] == good and [each["custom_id"] for each in results(output)] == ["é", "cold"]
    source.write_text(line(cluster, "é", "Another question"))
    assert "does not ask for" in batch(cluster, source, output).stderr and len(results(output)) == 2
    assert "not the output of a batch" in batch(cluster, source, _written(tmp_path / "notes", "mine\n")).stderr


def _written(path, text):
    path.write_text(text)
    return path


def _heed_sigint():
    """A shell's background job ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_after_interruptions_no_result_is_lost_or_doubled_and_a_full_router_fails_none(cluster, tmp_path):
    source = _written(tmp_path / "in.jsonl", "\n".join(line(cluster, str(n), f"Say {n}") for n in range(300)))
    output, flags = tmp_path / "out.jsonl", ["--concurrency", 40]  # more than the router takes
    for number in (signal.SIGKILL, signal.SIGINT):
        size = output.stat().st_size if output.exists() else 0
        with subprocess.Popen(command(cluster, source, output, "--concurrency", 2), preexec_fn=_heed_sigint) as running:
            eventually(lambda size=size: output.exists() and output.stat().st_size > size + 100)
            with frozen(cluster.node("prefill")):
                assert "another run is writing" in batch(cluster, source, output).stderr
                os.kill(running.pid, number)
                assert running.wait(30) in (-signal.SIGKILL, 130)
        with output.open("ab") as file:
            file.write(b'{"id": "batch_req_0123')
    last = batch(cluster, source, output, *flags)
    assert last.returncode == 0 and "have their results already" in last.stderr
    assert sorted(int(each["custom_id"]) for each in results(output)) == list(range(300))


def test_one_prompt_runs_over_a_folder_with_a_schema(cluster, tmp_path):
    (folder := tmp_path / "media" / "trip").mkdir(parents=True)
    files = {"a.PNG": saved(picture(1)), "broken.jpg": b"?", "Thumbs.db": b"?", "._a.png": b"?", "two.pdf": numbered(2)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (schema := tmp_path / "schema.json").write_bytes(json.dumps({"enum": ["cat", "dog"]}).encode("utf-8-sig"))
    flags = ["--prompt", "What is this?", "--schema", schema, "--each-page", "--max-tokens", 20]
    run = batch(cluster, folder.parent, output := tmp_path / "out.jsonl", *flags)
    by_name = {each["custom_id"]: each for each in results(output)}
    assert by_name.pop("trip/broken.jpg")["response"]["status_code"] == 400 and "'Thumbs.db'" in run.stderr
    assert by_name.keys() == {"trip/a.PNG", "trip/two.pdf#page=1", "trip/two.pdf#page=2"}
    for each in by_name.values():
        assert json.loads(each["response"]["body"]["choices"][0]["message"]["content"]) in ("cat", "dog")
    (folder / "broken.jpg").write_bytes(saved(picture(2), "JPEG"))
    assert batch(cluster, folder.parent, output, *flags, "--retry-failed").returncode == 0 and len(results(output)) == 4
    assert "with --prompt" in batch(cluster, folder, tmp_path / "other.jsonl").stderr
    mistyped = batch(cluster, folder, unwritten := tmp_path / "other.jsonl", "--prompt", "What?", "--model", "nobody")
    assert "nobody" in mistyped.stderr and not unwritten.exists()
