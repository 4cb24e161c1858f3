"""The page, as its user meets it."""

import psutil
import pytest

from support import tiny, tools
from support.browser import ask, expect, opened
from support.clips import moving, video, video_part
from support.cluster import Cluster, frozen
from support.documents import document_part, numbered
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
        expect(page.locator(".figures")).to_contain_text(f"{expected['usage']['prompt_tokens']} tokens in")
        counts = {name: page.locator(f".span.{name}").count() for name in ("encode", "transfer", "prefill", "decode")}
        assert counts["transfer"] == counts["encode"] + 1 > 8 and counts["prefill"] > 1 and counts["decode"] == 1
        page.locator(".span.decode").hover()
        expect(page.locator("#detail")).to_contain_text("tokens: 11")

        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Prompt").fill("Go on")
        with frozen(cluster.node("decode")):
            page.get_by_role("button", name="Send").dblclick()
            expect(page.locator(".answer")).not_to_be_empty()  # the first token, while the others cannot come
            expect(page.locator(".card.prefill")).to_contain_text("1 running")
            expect(page.locator(".waiting")).to_have_text("Waiting for the next token…")
            page.get_by_role("button", name="Stop").dblclick()
            expect(page.locator(".card.prefill")).to_contain_text("0 running")
            expect(page.locator(".figures")).to_contain_text(["stopped"])
            page.keyboard.type("And then?\n")  # the box has the focus again
            expect(page.locator(".card.prefill")).to_contain_text("1 running")
            page.keyboard.press("Escape")
            expect(page.locator(".card.prefill")).to_contain_text("0 running")

        for name, kind in (("a.png", "image/png"), ("a.zip", "application/zip")):
            page.locator("#files").set_input_files({"name": name, "mimeType": kind, "buffer": b"no picture"})
            expect(page.get_by_role("alert")).to_contain_text(name)
            expect(page.locator("#attachments li")).to_have_count(0)


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_on_a_phone_a_conversation_about_a_pdf_stays_in_view(cluster):
    document = numbered(1)
    with opened(cluster.url, viewport={"width": 390, "height": 720}) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
        page.locator("#files").set_input_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": document})
        page.get_by_label("Tokens").fill("200")
        first = ask(page, "Read it.")
        expect(page.get_by_label("Prompt")).to_be_empty()
        second = ask(page, "Again.")
        messages = [
            *user(document_part(document), "Read it."),
            {"role": "assistant", "content": first},
            *user("Again."),
        ]
        assert second == cluster.chat(messages, 200)["choices"][0]["message"]["content"].lstrip()
        expect(page.locator("#turns > li")).to_have_count(4)
        expect(page.locator(".figures").last).to_be_in_viewport()
        page.get_by_label("Tokens").fill("999999")
        ask(page, "Too much.")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        expect(page.get_by_label("Prompt")).to_have_value("Too much.")
        assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_on_a_laptop_the_buttons_stay_in_view_while_an_answer_grows(cluster):
    with opened(cluster.url, viewport={"width": 800, "height": 600}) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Tokens").fill("400")
        ask(page, "Go on and on.")
        assert page.locator("#turns").evaluate("turns => turns.scrollHeight > turns.clientHeight")
        expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=0.9)


def test_reasoning_stands_apart_and_the_chosen_model_outlasts_a_failed_poll(tmp_path):
    tables = {"poet": tiny.save_reciter(tmp_path / "poet", ["A poem"]), "agent": tools.save_agent(tmp_path / "agent")}
    (config := tmp_path / "a.toml").write_text(
        "".join(f'[models.{name}]\nsource = "{path}"\nload = true\n' for name, path in tables.items())
    )
    with Cluster(None) as cluster:
        cluster.up("--config", config, "--workers", 1, "--device", "cpu", "--kv-cache-size", "8MiB", forked=True)
        rows = [line for line in run(cluster, "status").stdout.splitlines() if line.startswith("worker-")]
        assert len(rows) == 1 and "poet@default" in rows[0] and "agent@default" in rows[0]
        with opened(cluster.url) as page:
            page.get_by_label("Model").select_option(index=1)
            chosen = page.get_by_label("Model").input_value()
            page.route("**/v1/fleet", lambda route: route.abort())
            expect(page.locator("#unseen")).to_have_text(
                "This page cannot see the cluster. The router does not answer."
            )
            ask(page, "Hi")
            expect(page.get_by_role("alert")).to_contain_text("cannot see the cluster")
            page.unroute("**/v1/fleet")
            expect(page.locator("#error")).to_be_empty()
            expect(page.get_by_label("Model")).to_have_value(chosen)
            page.get_by_label("Model").select_option("agent")
            assert tools.THOUGHT not in ask(page, "Will it rain?")
            expect(page.locator(".reasoning p")).to_have_text(tools.THOUGHT)
            nodes = cluster.nodes("worker")
            (lost,) = (node for node in nodes if [each["name"] for each in node["models"]] == ["agent"])
            with frozen(next(node for node in nodes if node["pid"] == psutil.Process(lost["pid"]).ppid())):
                psutil.Process(lost["pid"]).kill()
                page.keyboard.type("And now?\n")
                expect(page.locator(".waiting")).to_contain_text("is ready for agent@default")
                expect(page.get_by_role("status")).to_have_text("Ready")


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
            assert ask(page, "Hi") == "".join(script) and page.locator(".answer *").count() == 0
            expect(page.locator("#models")).to_contain_text("<i>model")
            cluster.processes[1].terminate()
            expect(page.get_by_role("status")).to_contain_text("no decode node")  # from when it begins to drain
            expect(page.get_by_role("status")).to_contain_text("nothing answers at")
            result = run(cluster, "status", "--api-key", "key")
            assert result.exit_code == 1 and "Not ready: no decode node" in result.stdout
            assert result.stdout.count("unreachable: nothing answers") == 1
            page.get_by_label("Prompt").fill("Anybody?")
            page.keyboard.press("Enter")
            expect(page.locator(".waiting")).to_contain_text("no decode node")
            page.keyboard.press("Escape")
            cluster.processes[2].terminate()
            expect(page.get_by_role("status")).to_have_text("The router does not answer")
