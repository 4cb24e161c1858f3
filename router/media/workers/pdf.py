"""Renders the pages of a PDF as a viewer shows them."""

import io
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from numpy.typing import NDArray

from router.media.workers.messages import Page, check_pixels
from router.media.workers.pdf_fonts import check_fonts

_HEAD_BYTES = 1024  # viewers look this far for the header
_TAIL_BYTES = 1 << 20
_OBJECT = re.compile(rb"\d\s+obj\b")
_PIXELS_PER_POINT = 2  # 144 dpi
_MAX_AREA = 4_100_000  # A3 at that resolution. Some scanners write a point for each pixel.
_BASE_MEMORY_BYTES, _MEMORY_BYTES_PER_PIXEL = 1 << 30, 8
_WHITE = (255, 255, 255, 255)
_CAUSES = {
    pdfium_c.FPDF_ERR_PASSWORD: "the PDF is encrypted, and needs a password. Send a copy without one",
    pdfium_c.FPDF_ERR_SECURITY: "the PDF is encrypted with a certificate or DRM. Send a copy that is not",
}


def is_pdf(file: BinaryIO) -> bool:
    file.seek(0)
    return b"%PDF-" in file.read(_HEAD_BYTES)


def pdf_pages(file: BinaryIO, max_pixels: int) -> Iterator[Page]:
    """Reads no page's content. The sizes follow rotation and crop boxes."""
    _check_complete(file)
    with _opened(file, max_pixels) as document:
        if document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:  # its only page asks for Adobe's viewer
            raise ValueError("the PDF is a dynamic XFA form, which cannot be rendered. Print it to a plain PDF")
        for index in range(len(document)):
            try:
                width, height = document.get_page_size(index)
            except pdfium.PdfiumError:
                raise ValueError(f"the PDF is damaged: page {index + 1} of {len(document)} is missing") from None
            if not (width > 0 and height > 0):
                raise ValueError(f"the PDF is damaged: page {index + 1} is cropped to nothing")
            scale = min(_PIXELS_PER_POINT, (_MAX_AREA / (width * height)) ** 0.5)
            yield Page(index, max(1, round(height * scale)), max(1, round(width * scale)), is_pdf=True)


def render_page(file: BinaryIO, page: Page, max_pixels: int) -> NDArray[np.uint8]:
    with _opened(file, max_pixels) as document:
        document.init_forms()
        content = document[page.index]
        for image in content.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE]):
            width, height = image.get_px_size()
            check_pixels(width, height, max_pixels)
        # `PdfPage.render` takes a scale and rounds up, which may miss the size that the model wants by a pixel.
        bitmap = pdfium.PdfBitmap.new_native(page.width, page.height, pdfium_c.FPDFBitmap_BGR, rev_byteorder=True)
        area = (0, 0, page.width, page.height)
        bitmap.fill_rect(_WHITE, *area)
        arguments = (bitmap, content, *area, 0, pdfium_c.FPDF_ANNOT | pdfium_c.FPDF_REVERSE_BYTE_ORDER)
        pdfium_c.FPDF_RenderPageBitmap(*arguments)
        if document.formenv:
            pdfium_c.FPDF_FFLDraw(document.formenv, *arguments)
        check_fonts(content)
        return np.asarray(bitmap.to_numpy())


@contextmanager
def _opened(file: BinaryIO, max_pixels: int) -> Iterator[pdfium.PdfDocument]:
    # A file without pages sets no error, and would get the last file's. This makes that one of format.
    pdfium_c.FPDF_LoadMemDocument64(b"", 0, None)
    try:
        with (
            _memory_limit(_BASE_MEMORY_BYTES + _MEMORY_BYTES_PER_PIXEL * max_pixels),
            pdfium.PdfDocument(file) as document,
        ):
            yield document
    except pdfium.PdfiumError as error:
        raise ValueError(_CAUSES.get(error.err_code, "the PDF is damaged, or has no pages")) from error


@contextmanager
def _memory_limit(size_bytes: int) -> Iterator[None]:
    """No header tells what a PDF unpacks to. One that needs more ends this process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (size_bytes if soft < 0 else min(soft, size_bytes), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _check_complete(file: BinaryIO) -> None:
    """PDFium would show what is left of a cut file, such as a form as it was before it was filled."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _TAIL_BYTES))
    _, end, rest = file.read().rpartition(b"startxref")
    if not end or _OBJECT.search(rest):
        raise ValueError("the PDF is damaged: it is truncated")
