"""Reads what a client sent as an image: one picture, or a document with a picture for each page."""

from itertools import islice
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from router.media.workers.image_pages import image_pages
from router.media.workers.images import FORMATS, decode_image
from router.media.workers.messages import Page, Pages
from router.media.workers.pdf import is_pdf, pdf_pages, render_page


def read_image(file: BinaryIO, max_pixels: int, max_pages: int) -> NDArray[np.uint8] | Pages:
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if not is_pdf(file):
            formats = ", ".join([*FORMATS, "PDF"])
            advice = "Save another kind of document as PDF, or send its text"
            raise ValueError(f"the file is not an image in a supported format ({formats}). {advice}") from None
        return Pages(list(islice(pdf_pages(file, max_pixels), max_pages + 1)))
    pages = list(islice(image_pages(image, file), max_pages + 1))
    return Pages(pages) if len(pages) > 1 else decode_image(image, pages[0].index, max_pixels)


def read_page(file: BinaryIO, page: Page, max_pixels: int) -> NDArray[np.uint8]:
    if page.is_pdf:
        return render_page(file, page, max_pixels)
    try:
        return decode_image(Image.open(file, formats=FORMATS), page.index, max_pixels)
    except OSError as error:
        raise ValueError(f"the file is damaged: {error}") from error
