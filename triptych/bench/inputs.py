"""Seeded photos, videos and texts. No two are alike, so that a cache helps only where a workload means it to."""

import base64
import copy
import importlib.util
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

PHOTO_SIZE = (640, 480)
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_SCREEN_SIZE, _LINE_HEIGHT, _BADGE_SIZE = (1280, 960), 24, (48, 20)
_CHAT_WORDS = 44
_FPS = 10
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
        raise BenchError("the photographs come from scikit-image: pip install scikit-image")
    return [Path(package.origin).with_name("data") / name for name in _PHOTOGRAPHS]


class Inputs:
    def __init__(self, seed: int, photographs: list[Image.Image] | None = None) -> None:
        self.random = random.Random(seed)
        self._photographs = photographs or [Image.open(path).convert("RGB") for path in sample_photographs()]

    def branch(self, seed: float | str) -> "Inputs":
        """With random numbers of its own."""
        other = copy.copy(self)
        other.random = random.Random(seed)
        return other

    def photo(self, size: tuple[int, int] = PHOTO_SIZE) -> str:
        """A data URL of a new 4:3 crop, scaled to that size."""
        source = self.random.choice(self._photographs)
        return _data_url(source.resize(size, box=self._crop(source)), "jpeg", quality=90)

    def video(self, duration_s: float) -> str:
        """A data URL of H.264 at 640x480, which pans and zooms from one new crop to another."""
        import av  # late, because every command imports this module

        source, file = self.random.choice(self._photographs), io.BytesIO()
        ends, frames = list(zip(self._crop(source), self._crop(source), strict=True)), max(2, round(duration_s * _FPS))
        with av.open(file, "w", "mp4") as container:
            stream = container.add_stream("h264", rate=_FPS, options={"preset": "ultrafast"})
            stream.width, stream.height = PHOTO_SIZE
            for index in range(frames):
                left, top, right, bottom = (first + (last - first) * index / frames for first, last in ends)
                frame = source.resize(PHOTO_SIZE, Image.Resampling.BILINEAR, (left, top, right, bottom))
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))  # type: ignore[no-untyped-call]
            container.mux(stream.encode(None))
        return f"data:video/mp4;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _crop(self, source: Image.Image) -> tuple[float, float, float, float]:
        width = min(source.width, source.height * 4 / 3) * self.random.uniform(0.7, 0.95)
        height = width * 3 / 4
        left = self.random.uniform(0, source.width - width)
        top = self.random.uniform(0, source.height - height)
        return left, top, left + width, top + height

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

    def words(self, count: int) -> list[str]:
        return self.random.choices(_WORDS, k=count)

    def _words(self, count: int) -> str:
        return " ".join(self.words(count))


def _data_url(image: Image.Image, kind: str, **options: int) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
