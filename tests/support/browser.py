"""A router's page in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextmanager
def opened(url, **options):
    """At the end, checks that the page asked for nothing elsewhere, and that no script failed or was blocked."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, problems = browser.new_page(**options), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on(
            "request",
            lambda each: each.url.removeprefix("blob:").startswith((url, "data:")) or problems.append(each.url),
        )
        page.goto(url)
        yield page
        assert not problems


def ask(page, prompt):
    """Returns the answer's text once it is whole."""
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return "".join(page.locator(".answer").all_text_contents()[-1:])
