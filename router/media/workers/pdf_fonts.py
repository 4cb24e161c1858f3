"""Notices text that PDFium would leave out of a page, and say nothing.

A media worker cannot open the system's fonts. For a font that a PDF only names, PDFium's own ones stand in, and they
have only Western European letters.
"""

import ctypes

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

_UNSEEN = (pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium_c.FPDF_TEXTRENDERMODE_CLIP)  # as behind a scan


def check_fonts(page: pdfium.PdfPage) -> None:
    """Changes the page, so render it first."""
    runs = [run for run in page.get_objects([pdfium_c.FPDF_PAGEOBJ_TEXT]) if _is_at_risk(run)]
    if not runs:
        return
    for run in runs:  # PDFium lists no text without a width, such as a lone missing letter. An outline gives it one.
        pdfium_c.FPDFTextObj_SetTextRenderMode(run, pdfium_c.FPDF_TEXTRENDERMODE_STROKE)
        run.transform(pdfium.PdfMatrix())
    text = page.get_textpage()
    for index in range(text.count_chars()):
        letter, run = chr(pdfium_c.FPDFText_GetUnicode(text, index)), text.get_textobj(index)
        if letter.isalnum() and run and _is_at_risk(run):
            font = run.get_font()
            if not pdfium_c.FPDFFont_GetGlyphPath(font, ord(letter), 1):
                raise ValueError(
                    f"the PDF does not embed its font {font.get_base_name()}, and the server has none with "
                    f"{letter!r}. Save it with its fonts embedded, or send the pages as images"
                )


def _is_at_risk(run: pdfium.PdfTextObj) -> bool:
    font, size_bytes = pdfium_c.FPDFTextObj_GetFont(run), ctypes.c_size_t()
    if pdfium_c.FPDFFont_GetIsEmbedded(font) or pdfium_c.FPDFTextObj_GetTextRenderMode(run) in _UNSEEN:
        return False
    pdfium_c.FPDFFont_GetFontData(font, None, 0, size_bytes)
    return size_bytes.value > 0  # a Type 3 font has no data, since the PDF itself draws its letters
