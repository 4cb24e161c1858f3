"""Decodes an image file into the upright 8-bit RGB picture that a viewer shows."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational, TiffImageFile
from pillow_heif import register_heif_opener

from router.media.workers.messages import check_pixels

# Only these: some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_LEAST_STRETCH, _MOST_STRETCH = 1.5, 2.5
_TURN = Image.Transpose
_UPRIGHT_BY_ORIENTATION = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # `max_pixels` replaces Pillow's own limit
Image.init()
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def decode_image(image: Image.Image, frame: int, max_pixels: int) -> NDArray[np.uint8]:
    image.seek(frame)
    size = shown_size(image)
    check_pixels(*size, max_pixels)
    is_stretched = size != image.size
    image.load()  # some readers turn the picture themselves, and then drop the tag
    if is_stretched:
        image = image.resize(size, Image.Resampling.NEAREST)
    turn = None
    with suppress(Exception):  # a viewer shows a photo whose metadata is broken; `exif_transpose` would refuse it
        turn = _UPRIGHT_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is not None:
        image = image.transpose(turn)
    return as_rgb(image)


def shown_size(image: Image.Image) -> tuple[int, int]:
    """A fax's pixels are twice as high as wide. Call this before loading."""
    if not isinstance(image, TiffImageFile):
        return image.size
    tags = ExifTags.Base
    across, down = (image.tag_v2.get(tag) for tag in (tags.XResolution, tags.YResolution))
    if not (isinstance(across, IFDRational) and isinstance(down, IFDRational) and down > 0):
        return image.size
    ratio = float(across) / float(down)
    if not _LEAST_STRETCH < ratio < _MOST_STRETCH:
        return image.size
    if image.tag_v2.get(tags.Orientation) in (5, 6, 7, 8):  # the size is that after a quarter turn
        return round(image.width * ratio), image.height
    return image.width, round(image.height * ratio)


def as_rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white or black
        levels = np.asarray(image)
        if image.mode == "F":
            grey = np.nan_to_num(levels * 255 if np.nanmax(levels) <= 1 else levels).clip(0, 255).round()
        elif image.mode == "I" and levels.max() <= 255:  # what numpy's default integers are saved as
            grey = levels.clip(0, 255)
        else:
            grey = levels.clip(0, 65_535) >> 8
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
