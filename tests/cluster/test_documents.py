"""A PDF or a scan is the same to the model as its pages, sent as images."""

import base64

import pypdfium2
import pytest

from support import tiny
from support.documents import box, document_part, encrypted, numbered, pdf, scan, text
from support.image_plans import check_plans
from support.media import picture, user

SIZE = (2 * tiny.TILE, 3 * tiny.TILE)  # in points, and also the pixels that the model wants
UNRENDERABLE = "<< /Type /Font /Subtype /Type1 /BaseFont /Arial /Encoding << /Differences [80 /afii10018] >> >>"


def report(title, pages=3):
    contents = (box((0.2 * n, 0.5, 1), 20, 20 * n, 150, 90) + text(f"{title} {n}", 9, 200, 30) for n in range(pages))
    return pdf(*contents, size=SIZE)


def test_a_pdf_equals_its_pages_as_images(cluster, reference):
    data = report("One")
    pages = [page.render().to_pil() for page in pypdfium2.PdfDocument(data)]
    completion = cluster.chat(user("Read", document_part(data), "and", picture(800)))
    reference.check(completion, user("Read", *pages, "and", picture(800)), 16)


@pytest.mark.parametrize("header", ["data:application/pdf;base64,", "data:application/octet-stream;base64,", ""])
def test_a_file_part_equals_an_image_part(cluster, header):
    data = report("File")
    part = {"type": "file", "file": {"filename": "report.pdf", "file_data": header + base64.b64encode(data).decode()}}
    as_file, as_image = cluster.chat(user(part, "Read.")), cluster.chat(user(document_part(data), "Read."))
    assert (as_file["prompt_token_ids"], as_file["choices"]) == (as_image["prompt_token_ids"], as_image["choices"])
    assert as_file["prompt_token_ids"].count(tiny.IMAGE) == 3 * 7 * tiny.ROWS


def test_a_scan_equals_its_pages_as_images(cluster, reference):
    pages = [picture(801), picture(802, (100, 300)), picture(801)]
    reference.check(cluster.chat(user(document_part(scan(pages)), "Read.")), user(*pages, "Read."), 16)


def test_pages_are_neither_rendered_nor_encoded_again(cluster):
    def counts():
        cluster.settle()
        return cluster.metric("media_items_total", cache="miss"), cluster.count("encode", "pieces_encoded")

    part, before = document_part(report("Two")), counts()
    cluster.chat(user("First", part))
    once = counts()
    cluster.chat(user("Second", part))
    assert once[0] == before[0] + 3 and once[1] > before[1] and counts() == once


@pytest.mark.parametrize("options", [{}, {"size": {"longest_edge": 50}}, {"size": {"longest_edge": 250}}], ids=str)
def test_an_images_plan_is_what_the_processor_does(tiny_vlm, options):
    check_plans(tiny_vlm, options)


def test_low_detail_is_a_tile_for_each_page(cluster):
    prompt = cluster.chat(user(document_part(numbered(20), detail="low")), 1)["prompt_token_ids"]
    assert prompt.count(tiny.IMAGE) == 20 * tiny.ROWS


@pytest.mark.parametrize(
    ("pages", "code", "cause"),
    [
        (1, "invalid_image", "page 1: the PDF does not embed"),
        (10, "context_length_exceeded", f"takes {100 * tiny.ROWS} in 10 page"),
        (20, "invalid_image", "--max-items of 20"),
    ],
)
def test_limits_are_checked_before_any_page_is_rendered(cluster, pages, code, cause):
    response = cluster.post(user(picture(803), document_part(numbered(pages, font=UNRENDERABLE))))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, code) and cause in error["message"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(encrypted(numbered(1), "secret"), "encrypted"), (numbered(1)[:300], "damaged")],
    ids=["encrypted", "cut"],
)
def test_a_pdf_that_cannot_be_opened_names_its_part(cluster, data, cause):
    response = cluster.post(user("Read", document_part(data)))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[1]") and cause in error["message"]
