"""PDFs and image files with pages, through a real media worker."""

import asyncio
import base64
import io
import json
import tempfile
import threading
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from pillow_heif import register_heif_opener
from pypdf import PdfWriter

from common.scheduling.tenant import DEFAULT_TENANT
from router.media.workers.messages import MediaLimits, ReadImage, ReadPage
from router.media.workers.pool import MediaWorkerPool
from support.decoding import list_pages, read_image, read_pages
from support.documents import HELVETICA, box, encrypted, numbered, pdf, scan, stream, text
from support.media import picture, saved
from triptych.batch.jobs import folder_jobs

register_heif_opener()

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
SMALL = (200, 100)
CORNERS = box((1, 0, 0), 0, 50, 50, 50) + box((0, 0, 1), 150, 0, 50, 50)  # top left, and bottom right
TWO_PAGES = numbered(2)
PAGES = [picture(1, (120, 80)), picture(2, (60, 90)), picture(3, (120, 80))]
CYRILLIC = "<< /Type /Font /Subtype /TrueType /BaseFont /Arial /Encoding << /Differences [65 /afii10018] >> >>"


def page(content="", **options):
    (pixels,) = read_pages(pdf(content, size=SMALL, **options))
    return pixels


def same(pages, others):
    return all(np.array_equal(a, b) for a, b in zip(pages, others, strict=True))


def has_ink(pixels):
    return (pixels < 128).any()


def tiff(*images, **options):
    """Of pairs: pixels, and their directory's fields."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for pixels, fields in images:
            writer.write(np.asarray(pixels), metadata=None, **fields)
    return file.getvalue()


def with_update(data):
    """As an editor saves a change: appended to the old file."""
    writer, file = PdfWriter(io.BytesIO(data), incremental=True), io.BytesIO()
    writer.pages[0].rotate(90)
    writer.write(file)
    return file.getvalue()


def test_pages_come_in_order_in_rgb_on_white():
    first, second = read_pages(pdf(CORNERS, "", size=SMALL))
    assert first.shape == (200, 400, 3)
    assert [tuple(first[y, x]) for y, x in ((0, 0), (0, -1), (-1, -1))] == [RED, WHITE, BLUE]
    assert (second == 255).all()


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_and_the_crop_box_are_applied(turns):
    shown = page(CORNERS, page=f"/Rotate {90 * turns} /CropBox [25 0 175 75]")
    assert np.array_equal(shown, np.rot90(page(CORNERS)[50:, 50:350], -turns))


def test_a_huge_page_is_scaled_down():
    (poster,) = list_pages(pdf("", size=(14_400, 7200)))
    assert poster.width * poster.height < 4_200_000 and poster.width // poster.height == 2


@pytest.mark.parametrize(("flags", "is_shown"), [(0, True), (2, False)], ids=["shown", "hidden"])
def test_annotations_are_as_on_screen(flags, is_shown):
    square = f"<< /Subtype /Square /Rect [0 0 50 50] /IC [1 0 0] /F {flags} >>"
    assert tuple(page(page=f"/Annots [{square}]")[150, 50]) == (RED if is_shown else WHITE)


APPEARANCES = pytest.mark.parametrize("appearance", ["", "/AP << /N 5 0 R >>"], ids=["left to the viewer", "saved"])


def form(value, appearance):
    field = f"<< /Subtype /Widget /FT /Tx /T (a) /V ({value}) /Rect [0 0 200 50] /DA (/F1 20 Tf 0 g) {appearance} >>"
    fonts = "<< /Font << /F1 3 0 R >> >>"
    drawn = stream(text(value, 5, 15, 20), f"/Subtype /Form /BBox [0 0 200 50] /Resources {fonts}")
    catalog = f"/AcroForm << /Fields [4 0 R] /DR {fonts} >>"
    return {"page": "/Annots [4 0 R]", "catalog": catalog, "objects": [field, drawn]}


@APPEARANCES
def test_a_filled_field_shows_its_value(appearance):
    assert has_ink(page(**form("Ada Lovelace", appearance))) and (page(**form("", appearance)) == 255).all()


@APPEARANCES
def test_a_batch_sends_each_page_of_a_form_as_it_looks_in_the_whole(appearance, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(data := pdf("", CORNERS, size=SMALL, **form("Ada Lovelace", appearance)))
    bodies = [json.loads(job.content()["content"]) for job in folder_jobs(tmp_path, [path], "?", {}, each_page=True)]
    urls = [body["messages"][0]["content"][0]["image_url"]["url"] for body in bodies]
    assert same(
        [each for url in urls for each in read_pages(base64.b64decode(url.partition(",")[2]))], read_pages(data)
    )


@pytest.mark.parametrize(
    "data",
    [
        encrypted(TWO_PAGES, user_password=""),
        b"\xef\xbb\xbf\r\n" + TWO_PAGES,
        TWO_PAGES + bytes(10_000),
        TWO_PAGES + b"<html>Thank you for your download</html>",
        TWO_PAGES.removesuffix(b"%%EOF\n"),
        TWO_PAGES.replace(b"1 0 obj", b"% the offsets are now wrong\n1 0 obj", 1),
    ],
    ids=["owner password", "prefix", "padding", "suffix", "no end mark", "wrong offsets"],
)
def test_a_pdf_that_viewers_open_equals_the_clean_one(data):
    assert same(read_pages(data), read_pages(TWO_PAGES))


def test_an_appended_change_counts():
    assert [each.width > each.height for each in list_pages(with_update(TWO_PAGES))] == [True, False]


def test_an_image_that_mentions_pdf_is_an_image():
    assert read_image(saved(PAGES[0], "JPEG", comment="from %PDF-1.7")).shape == (80, 120, 3)


def test_text_that_needs_no_font_of_the_servers_is_let_through():
    assert not has_ink(page("3 Tr " + text("A", 5, 5), font=CYRILLIC))  # as recognized text behind a scan
    type3 = (
        "<< /Type /Font /Subtype /Type3 /FontBBox [0 0 1 1] /FontMatrix [1 0 0 1 0 0] /FirstChar 65 /LastChar 65 "
        "/Widths [1] /Encoding << /Differences [65 /A] >> /CharProcs << /A 4 0 R >> >>"
    )
    assert has_ink(page(text("A", 5, 5), font=type3, objects=[stream("1 0 d0 0 0 1 1 re f")]))
    assert has_ink(page(text("Größe, été", 5, 5) + text(" "), font=HELVETICA.replace("Helvetica", "Calibri")))


BAD_FILES = {
    "encrypted, and needs a password": encrypted(TWO_PAGES, "secret"),
    "encrypted with a certificate": encrypted(TWO_PAGES, "secret").replace(b"/Standard", b"/PubSec  "),
    "damaged: it is truncated": TWO_PAGES[: len(TWO_PAGES) // 2],
    "it is truncated": with_update(TWO_PAGES)[: len(TWO_PAGES) + 60],
    "is damaged": b"%PDF-1.7\nnothing\nstartxref\n9\n%%EOF",
    "has no pages": pdf(),
    "page 1 is cropped to nothing": pdf("", page="/CropBox [1000 1000 1200 1200]"),
    "damaged: page 2 of 2 is missing": TWO_PAGES.replace(b"6 0 R]", b"9 0 R]"),
    "XFA form": pdf("", catalog="/NeedsRendering true /AcroForm << /Fields [] /XFA 4 0 R >>", objects=[stream("")]),
    "does not embed its font Arial.*Б": pdf(text("A"), font=CYRILLIC),
    "50000x50000 pixels exceed": pdf(
        "/Scan Do",
        resources="/XObject << /Scan 4 0 R >>",
        objects=[stream("", "/Subtype /Image /Width 50000 /Height 50000 /BitsPerComponent 8 /ColorSpace /DeviceGray")],
    ),
    "truncated at image 3": scan(PAGES)[: len(scan(PAGES[:2])) + 20],
    "damaged: image file is truncated": scan(PAGES)[:-200],
    "page 2 is damaged, or of an unsupported kind": tiff((PAGES[0], {}), (np.zeros((8, 8), complex), {})),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_name_their_cause(cause):
    with pytest.raises(ValueError, match=cause):
        read_pages(BAD_FILES[cause])


@pytest.mark.slow
def test_a_pdf_that_unpacks_to_gigabytes_ends_only_its_worker():
    packed = zlib.compress(b"0 0 1 1 re f\n" * 20_000_000).decode("latin-1")
    shapes = (
        f"<< /Subtype /Form /BBox [0 0 1 1] /Filter /FlateDecode /Length {len(packed)} >>\nstream\n{packed}\nendstream"
    )
    with pytest.raises(ValueError, match="crashed"):
        page("/Shapes Do", resources="/XObject << /Shapes 4 0 R >>", objects=[shapes])
    assert has_ink(page(CORNERS))


@pytest.mark.parametrize("data", [numbered(50), scan(PAGES * 20)], ids=["PDF", "TIFF"])
def test_listing_stops_beyond_the_limit(data):
    assert len(list_pages(data, max_pages=5)) == 6


def test_a_photo_does_not_wait_for_pages():
    pool, limits, finish = MediaWorkerPool(timeout_s=60), MediaLimits(10**7, 1), threading.Event()
    page_job = ReadPage(limits, list_pages(TWO_PAGES)[0])

    async def run(job, data, read):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(data)
            return await pool.run(DEFAULT_TENANT, job, file, read)

    async def scenario():
        pages = [asyncio.create_task(run(page_job, TWO_PAGES, lambda _: finish.wait())) for _ in range(20)]
        await asyncio.sleep(0)  # they take every place that they can
        try:
            async with asyncio.timeout(60):
                return await run(ReadImage(limits, 1), saved(PAGES[0]), lambda worker: list(worker.arrays()))
        finally:
            for each in pages:
                each.cancel()
            finish.set()

    assert same(asyncio.run(scenario()), PAGES[:1])


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_each_page_of_a_tiff_equals_a_file_of_its_own(options):
    pages = [PAGES[0].convert(mode) for mode in ("P", "L", "RGB", "1", "RGBA", "P", "CMYK")] + PAGES
    assert same(read_pages(scan(pages, **options)), [read_image(saved(each, "TIFF")) for each in pages])


def test_each_page_has_its_own_orientation():
    turned = PAGES[1].transpose(Image.Transpose.ROTATE_90), {"extratags": [(0x0112, "H", 1, 6)]}
    data = tiff((PAGES[0], {}), turned, (PAGES[2], {}), byteorder=">")
    assert same(read_pages(data), PAGES)
    assert [(each.width, each.height) for each in list_pages(data)] == [each.size for each in PAGES]


def test_a_tiffs_thumbnails_and_masks_are_not_pages():
    first, second = (PAGES[0], {}), (PAGES[1], {"subfiletype": 2})
    thumbnail = PAGES[0].reduce(4), {"subfiletype": 1}
    mask = np.ones((80, 120), bool), {"subfiletype": 4, "photometric": "mask"}
    assert same(read_pages(tiff(first, thumbnail, mask, second, thumbnail)), PAGES[:2])
    for images in ((first, thumbnail, mask), (thumbnail, first)):
        assert np.array_equal(read_image(tiff(*images)), PAGES[0])
    assert np.array_equal(read_image(tiff(thumbnail)), thumbnail[0])


def test_a_heic_gives_its_images_without_their_thumbnails():
    pages = read_pages(scan(PAGES, "HEIF", quality=100, primary_index=1, thumbnails=[32]))
    assert all(np.abs(a.astype(int) - b).mean() < 8 for a, b in zip(pages, PAGES, strict=True))


def test_a_files_fault_is_not_blamed_on_the_next():
    for cause in ("encrypted, and needs a password", "has no pages"):
        with pytest.raises(ValueError, match=cause):
            read_pages(BAD_FILES[cause])


def test_a_fax_is_stretched_as_in_a_viewer():
    fax = tiff(*[(np.zeros((98, 204), np.uint8), {"resolution": (204, 98)})] * 2)
    assert [pixels.shape for pixels in read_pages(fax)] == [(204, 204, 3)] * 2
