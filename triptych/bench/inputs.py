"""Seeded photos and texts. No two are alike, so that a cache helps only where a workload means it to."""

import base64
import importlib.util
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

_PHOTO_SIZE = (640, 480)
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_SCREEN_SIZE, _LINE_HEIGHT, _BADGE_SIZE = (1280, 960), 24, (48, 20)
_CHAT_WORDS = 44
_WORDS = """
    river garden window market winter engine letter bridge forest kitchen planet doctor music island paper
    mountain village camera silver teacher morning ocean bread station museum horse candle desert library
    storm flower machine castle summer friend road glass harbor story cloud farm clock stone train
""".split()  # noqa: SIM905


class BenchError(Exception):
    """The benchmark cannot go on. The message says why."""


def sample_photographs() -> list[Path]:
    """The real photographs that scikit-image ships."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise BenchError("the photographs come from scikit-image: install it, or Triptych's `bench` extra")
    return [Path(package.origin).with_name("data") / name for name in _PHOTOGRAPHS]


class Inputs:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._photographs = [Image.open(path).convert("RGB") for path in sample_photographs()]

    def photo(self) -> str:
        """A data URL of a new 4:3 crop, scaled to 640x480."""
        source = self.random.choice(self._photographs)
        width = min(source.width, source.height * 4 / 3) * self.random.uniform(0.7, 0.95)
        height = width * 3 / 4
        left = self.random.uniform(0, source.width - width)
        top = self.random.uniform(0, source.height - height)
        return _data_url(source.resize(_PHOTO_SIZE, box=(left, top, left + width, top + height)), "jpeg", quality=90)

    def screenshots(self, count: int) -> list[str]:
        """Data URLs of a screen full of text. Each has one more small badge, anywhere, than the one before."""
        screen = Image.new("RGB", _SCREEN_SIZE, "white")
        draw, urls = ImageDraw.Draw(screen), []
        for top in range(0, screen.height, _LINE_HEIGHT):
            draw.text((8, top), self._words(30), "black", font_size=16)
        for number in range(count):
            urls.append(_data_url(screen, "png"))
            left, top = (
                self.random.randrange(whole - part) for whole, part in zip(_SCREEN_SIZE, _BADGE_SIZE, strict=True)
            )
            draw.rectangle((left, top, left + _BADGE_SIZE[0], top + _BADGE_SIZE[1]), "red")
            draw.text((left + 4, top), str(number), "white", font_size=16)
        return urls

    def question(self) -> str:
        return f"{self._words(3).capitalize()}?"

    def chat(self, words: int = _CHAT_WORDS) -> str:
        return f"{self._words(words).capitalize()}. Tell a story with these words."

    def _words(self, count: int) -> str:
        return " ".join(self.random.choices(_WORDS, k=count))


def _data_url(image: Image.Image, kind: str, **options: int) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
