import numpy as np
import pytest
from PIL import Image

from router.intake.images import decode_image
from support.media import picture, saved

PICTURE = picture(0, (120, 80))


def decoded(data):
    return np.asarray(decode_image(data, max_pixels=10_000), dtype=int)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("PNG", "L"),
        ("PNG", "P"),
        ("GIF", "P"),
        ("BMP", "RGB"),
        ("TIFF", "CMYK"),
        ("JPEG", "CMYK"),
        ("WEBP", "RGB"),
        ("AVIF", "RGB"),
    ],
)
def test_formats_and_modes_give_rgb(kind, mode):
    image = PICTURE.convert(mode)
    assert np.abs(decoded(saved(image, kind, quality=100)) - np.asarray(image.convert("RGB"))).mean() < 8


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (decoded(saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)) == np.asarray(PICTURE)).all()


def test_16_bit_grey_is_scaled():
    grey = np.asarray(PICTURE.convert("L"))
    assert (decoded(saved(Image.fromarray(grey.astype(np.uint16) * 257))) == grey[..., None]).all()


def test_hidden_pixels_are_white():
    clear = PICTURE.copy()
    clear.putalpha(0)
    assert (decoded(saved(clear)) == 255).all()
    assert (decoded(saved(Image.new("P", (4, 4), 0), "GIF", transparency=0)) == 255).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html></html>", "not an image"),
        (saved(PICTURE)[:-200], "truncated"),
        (saved(Image.new("1", (101, 100))), "101x100 pixels exceed"),
    ],
    ids=["empty", "html", "truncated", "large"],
)
def test_bad_files_name_their_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        decoded(data)
