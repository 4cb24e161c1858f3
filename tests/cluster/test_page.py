"""The page, as its user meets it."""

import pytest

from support import tiny
from support.browser import ask, expect, opened
from support.clips import moving, video, video_part
from support.cluster import Cluster, frozen
from support.media import picture, saved, user
from support.terminal import run

pytestmark = pytest.mark.slow

DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "<b>photo.png", {type: "image/png"}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_dropped_media_gives_the_apis_answer_and_its_timeline(cluster):
    clip = video(moving(4, seed=720))
    with opened(cluster.url) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.locator(".node b")).to_have_text(
            [cluster.node(role)["id"] for role in ("encode", "prefill", "decode")]
        )
        page.evaluate(DROP, list(saved(picture(720))))
        page.locator("#files").set_input_files({"name": "clip.mp4", "mimeType": "video/mp4", "buffer": clip})
        page.get_by_label("Tokens").fill("12")
        shown = ask(page, "What is this?")
        expected = cluster.chat(user(picture(720), video_part(clip), "What is this?"), 12)
        assert shown == expected["choices"][0]["message"]["content"].lstrip()
        expect(page.locator("#figures")).to_contain_text(f"{expected['usage']['prompt_tokens']} tokens in")
        counts = {name: page.locator(f".span.{name}").count() for name in ("encode", "transfer", "prefill", "decode")}
        assert counts["transfer"] == counts["encode"] + 1 > 8 and counts["prefill"] > 1 and counts["decode"] == 1
        page.locator(".span.decode").hover()
        expect(page.locator("#detail")).to_contain_text("tokens: 11")

        for name in ("<b>photo.png", "clip.mp4"):
            page.get_by_label(f"Remove {name}").click()
        with frozen(cluster.node("decode")):
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#answer")).not_to_be_empty()  # the first token, while the others cannot come
            expect(page.locator(".card.prefill")).to_contain_text("1 running")
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".card.prefill")).to_contain_text("0 running")

        page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no picture"})
        ask(page, "And this?")
        expect(page.get_by_role("alert")).to_contain_text("messages[0].content[0]")


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_it_shows_a_worker_and_both_its_duties(cluster):
    with cluster.with_worker() as router, opened(router.url) as page:
        expect(page.locator(".card.worker")).to_contain_text("duty: both")
        expect(page.locator("#roles h3:visible")).to_have_text(["encode", "worker"])
        page.get_by_label("Tokens").fill("12")
        ask(page, "Who answers?")
        assert [page.locator(f".span.{name}").count() for name in ("prefill", "decode", "transfer")] == [1, 1, 0]


def test_an_answer_stays_text_and_the_page_asks_for_the_key(tmp_path):
    script = ["<img src=x onerror=alert(1)>", "<b>&amp;</b>", "\x1b]0;title\x07\x9b2J"]
    with Cluster(tiny.save_reciter(tmp_path / "<i>model", script), api_key="key") as cluster:
        cluster.start_roles([(role, "--device", "cpu") for role in ("prefill", "decode")], "--api-key", "key")
        printed = run(cluster, "chat", "Hi", "--temperature", 0, "--api-key", "key").stdout
        assert printed == f"{script[0]}{script[1]}]0;title2J\n"
        with opened(cluster.url) as page:
            for key, state in {"wrong": "The key is wrong", "key": "Ready"}.items():
                expect(page.locator(".node")).to_have_count(0)
                page.get_by_label("API key").fill(key)
                page.get_by_role("button", name="Use key").click()
                expect(page.get_by_role("status")).to_have_text(state)
            assert ask(page, "Hi") == "".join(script) and page.locator("#answer *").count() == 0
            expect(page.locator("#models")).to_contain_text("<i>model")
            cluster.processes[1].terminate()
            expect(page.get_by_role("status")).to_contain_text("no decode node")
            result = run(cluster, "status", "--api-key", "key")
            assert result.exit_code == 1 and "Not ready: no decode node" in result.stdout
            cluster.processes[2].terminate()
            expect(page.get_by_role("status")).to_have_text("The router does not answer")
