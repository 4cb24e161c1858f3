"""Decodes an image file into the upright 8-bit RGB picture that a viewer shows."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Only these: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

Image.MAX_IMAGE_PIXELS = None  # `max_pixels` replaces Pillow's own limit


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Raises ValueError with the cause."""
    if not data:
        raise ValueError("the file is empty")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise ValueError(f"its {image.width}x{image.height} pixels exceed the limit of {max_pixels}")
            return _as_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError(f"the file is not an image in a supported format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's readers raise many types
        raise ValueError(f"the image cannot be read: {error}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
