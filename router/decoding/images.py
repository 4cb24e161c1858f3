"""Decodes an image file into the upright 8-bit RGB picture that a viewer shows."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

# Only these: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

Image.MAX_IMAGE_PIXELS = None  # `max_pixels` replaces Pillow's own limit
Image.init()
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ValueError(f"its {width}x{height} pixels exceed the server's --max-pixels of {max_pixels}")


def decode_image(file: BinaryIO, max_pixels: int) -> NDArray[np.uint8]:
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"the file is not an image in a supported format ({', '.join(_FORMATS)})") from None
    check_pixels(image.width, image.height, max_pixels)
    ImageOps.exif_transpose(image, in_place=True)
    return as_rgb(image)


def as_rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white or black
        levels = np.asarray(image)
        if image.mode == "F":
            grey = np.nan_to_num(levels * 255 if np.nanmax(levels) <= 1 else levels).clip(0, 255).round()
        else:
            grey = levels.clip(0, 65_535) >> 8
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
