"""Turns a PDF of three pages into Markdown with granite-docling, and checks its table. It needs `docling-core`."""

import argparse
import base64
import io
import time

import pypdfium2
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

from support import tiny
from support.cluster import Cluster
from support.documents import pdf, text
from support.media import user

TABLE = [
    ["Region", "Units", "Growth"],
    ["North", "120", "4%"],
    ["South", "95", "7%"],
    ["East", "143", "2%"],
    ["West", "88", "11%"],
]
SECTIONS = {
    "Quarterly report": "Sales rose in every region during the third quarter.",
    "Sales by region": "The table lists the units that each region sold.",
    "Outlook": "We expect the new warehouse to open in spring.",
}
COLUMN, ROW, LEFT, TOP = 150, 26, 72, 640


def report():
    pages = [text(title, size=22) + text(sentence, y=670) for title, sentence in SECTIONS.items()]
    for row, cells in enumerate(TABLE, start=1):
        for column, cell in enumerate(cells):
            x, y = LEFT + column * COLUMN, TOP - row * ROW
            pages[1] += f"{x} {y} {COLUMN} {ROW} re S\n" + text(cell, x + 8, y + 8)
    return pdf(*pages)


def single_pages(data):
    """The model was trained on one page at a time."""
    source = pypdfium2.PdfDocument(data)
    for index in range(len(source)):
        single, file = pypdfium2.PdfDocument.new(), io.BytesIO()
        single.import_pages(source, [index])
        single.save(file)
        yield file.getvalue()


def file_part(data):
    return {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{base64.b64encode(data).decode()}"}}


def as_markdown(cluster, data):
    chats = [user(file_part(page), "Convert this page to docling.") for page in single_pages(data)]
    completions = cluster.chat_at_once(chats, 1024, skip_special_tokens=False)
    tags = [completion["choices"][0]["message"]["content"] for completion in completions]
    pages = DocTagsDocument.from_doctags_and_image_pairs(tags, None)
    return DoclingDocument.load_from_doctags(pages).export_to_markdown()


def check(markdown):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if line.startswith("|")]
    assert rows[:1] + rows[2:] == TABLE, "the table differs"
    assert all(title in markdown and sentence in markdown for title, sentence in SECTIONS.items()), "text is missing"


def main():
    flags = argparse.ArgumentParser(description=__doc__, epilog="Flags go to `triptych up`.").parse_known_args()[1]
    with Cluster(tiny.GRANITE_DOCLING, prints_log=False) as cluster:
        cluster.up(*flags)
        cluster.http.timeout = None
        for name in ("first", "cached"):
            started_s = time.perf_counter()
            markdown = as_markdown(cluster, report())
            print(f"{markdown}\n\n{name}: {time.perf_counter() - started_s:.1f} s\n", flush=True)
            check(markdown)


if __name__ == "__main__":
    main()
