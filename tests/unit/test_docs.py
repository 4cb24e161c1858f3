"""The manual's links, and the source paths that it names, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = "benchmarks|common|decode_node|docs|encode_node|k8s|prefill_node|router|tests|triptych|\\.ci"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


@every_page
def test_source_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:\.\./)?((?:{FOLDERS})/[\w/.-]*)", page.read_text())
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def test_the_readme_links_to_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert set(others) - {file for file, _ in links(readme)} == set()
