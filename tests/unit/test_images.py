import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from support.decoding import read_image
from support.media import picture, saved

register_heif_opener()

PICTURE = picture(0, (120, 80))


def decoded(data):
    return read_image(data, pixels=10_000).astype(int)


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
        ("HEIF", "RGB"),
        ("JPEG", "L"),
        ("MPO", "RGB"),
        ("TIFF", "1"),
        ("TIFF", "LAB"),
    ],
)
def test_formats_and_modes_give_rgb(kind, mode):
    image = PICTURE.convert(mode)
    assert np.abs(decoded(saved(image, kind, quality=100)) - np.asarray(image.convert("RGB"))).mean() < 8


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(PICTURE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes(), icc_profile=profile)
    assert np.abs(decoded(data) - np.asarray(PICTURE)).mean() < 10


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_equals_pillows(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PICTURE, exif=exif.tobytes())
    assert np.array_equal(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_broken_metadata_does_not_hide_the_picture(kind):
    assert np.abs(decoded(saved(PICTURE, kind, exif=b"Exif\0\0not a directory")) - np.asarray(PICTURE)).mean() < 10


@pytest.mark.parametrize(
    ("kind", "scale"),
    [("PNG", np.uint16(257)), ("TIFF", np.uint16(257)), ("TIFF", np.float32(1 / 255)), ("TIFF", np.int32(1))],
)
def test_deep_grey_is_scaled(kind, scale):
    grey = np.asarray(PICTURE.convert("L"))
    assert (decoded(saved(Image.fromarray(grey * scale), kind)) == grey[..., None]).all()


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF", "MPO"])
def test_an_animation_or_a_photo_with_a_preview_gives_its_first_frame(kind):
    data = saved(Image.new("RGB", (20, 20), "red"), kind, save_all=True, append_images=[Image.new("RGB", (20, 20))])
    assert np.abs(decoded(data) - (255, 0, 0)).max() < 8


def test_hidden_pixels_are_white():
    clear = PICTURE.copy()
    clear.putalpha(0)
    for kind in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF"):
        assert (decoded(saved(clear, kind)) == 255).all()
    assert (decoded(saved(clear.convert("LA"))) == 255).all()
    assert (decoded(saved(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3))) == 255).all()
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


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_half_a_file_is_refused(kind):
    data = saved(PICTURE, kind)
    with pytest.raises(ValueError):
        decoded(data[: len(data) // 2])
