"""Test images and chat messages."""

import base64
import io

import numpy as np
from PIL import Image


def picture(seed, size=(200, 130)):
    """Smooth random colour, different in every tile."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)).resize(size)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    """One user message from strings, PIL images and ready parts."""

    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return image_part(data_url(saved(value))) if isinstance(value, Image.Image) else value

    return [{"role": "user", "content": [part(value) for value in parts]}]
