"""Test documents: PDFs written object by object, and image files with several pages."""

import io
import zlib

from pypdf import PdfWriter

from support.media import data_url, image_part, saved

LETTER = (612, 792)
HELVETICA = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"


def text(words, x=72, y=700, size=12):
    return f"BT /F1 {size} Tf {x} {y} Td ({words}) Tj ET\n"


def box(colour, x, y, width, height):
    return f"q {' '.join(map(str, colour))} rg {x} {y} {width} {height} re f Q\n"


def stream(data, entries=""):
    packed = zlib.compress(data.encode("latin-1") if isinstance(data, str) else data, 1)
    return f"<< {entries} /Filter /FlateDecode /Length {len(packed)} >>\nstream\n{packed.decode('latin-1')}\nendstream"


def pdf(*contents, size=LETTER, page="", catalog="", font=HELVETICA, resources="", objects=()):
    """A page for each content. `page` and `catalog` are further entries, and `objects` are numbered from 4."""
    first = 4 + len(objects)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(contents)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} /MediaBox [0 0 {size[0]} {size[1]}] >>",
        font,
        *objects,
    ]
    for content in contents:
        entries = f"/Resources << /Font << /F1 3 0 R >> {resources} >> /Contents {len(bodies) + 2} 0 R {page}"
        bodies += [f"<< /Type /Page /Parent 2 0 R {entries} >>", stream(content)]
    out, table = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, start=1):
        table += f"{len(out):010} 00000 n \n"
        out += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R >>\nstartxref\n{len(out)}\n%%EOF\n"
    return (out + table + trailer).encode("latin-1")


def numbered(pages, title="Page", **options):
    return pdf(*(text(f"{title} {number}", size=90, y=400) for number in range(1, pages + 1)), **options)


def encrypted(data, user_password):
    writer, file = PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    writer.encrypt(user_password, "owner", permissions_flag=0, algorithm="RC4-128")
    writer.write(file)
    return file.getvalue()


def scan(pages, kind="TIFF", **options):
    first, *rest = (page.copy() for page in pages)  # Pillow leaves the settings of one save on them for the next
    return saved(first, kind, save_all=True, append_images=rest, **options)


def document_part(data, **fields):
    return image_part(data_url(data), **fields)
