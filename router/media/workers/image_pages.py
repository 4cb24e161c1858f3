"""Which frames of an image file are pages. Previews, masks, second views and an animation's later frames are not."""

from collections.abc import Iterator
from typing import BinaryIO

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from router.media.workers.images import shown_size
from router.media.workers.messages import Page

_TAG = ExifTags.Base
_BIG_TIFF = 43
_REDUCED_OR_MASK = 0b101  # in NewSubfileType
_REDUCED = 2  # in the older SubfileType
_UNREAD = -1


def image_pages(image: Image.Image, file: BinaryIO) -> Iterator[Page]:
    """Decodes nothing. There is at least one page."""
    for number, frame in enumerate(_frames(image, file), start=1):
        try:
            image.seek(frame)
        except (OSError, SyntaxError, TypeError, KeyError) as error:
            raise ValueError(f"page {number} is damaged, or of an unsupported kind: {error}") from error
        width, height = shown_size(image)
        yield Page(frame, height, width)


def _frames(image: Image.Image, file: BinaryIO) -> Iterator[int]:
    frames = iter(_tiff_frames(file) if image.format == "TIFF" else _heif_frames(image))
    yield next(frames, image.tell())  # a camera's raw file may list only its preview
    yield from frames


def _heif_frames(image: Image.Image) -> list[int]:
    """libheif has left out thumbnails and depth maps. Of a stereo pair or of alternatives, a viewer shows one."""
    if image.format != "HEIF":
        return []
    primary, hidden = image.tell(), set()
    for group in image.info.get("entity_groups", ()):
        if group["type"] in ("ster", "altr", "pymd"):
            hidden.update(group["images"])
    return [frame for frame in range(getattr(image, "n_frames", 1)) if frame == primary or frame not in hidden]


def _tiff_frames(file: BinaryIO) -> Iterator[int]:
    """Reads the directories itself, because Pillow cannot seek to a mask or count past one."""
    file.seek(0)
    header = file.read(16)
    tags = ImageFileDirectory_v2(header if header[2] == _BIG_TIFF else header[:8])
    seen: set[int] = set()
    while tags.next > 0 and tags.next not in seen:
        frame = len(seen)
        seen.add(file.seek(tags.next))
        tags.next = _UNREAD
        tags.load(file)  # it only warns if the file ends
        if frame and tags.next == _UNREAD:  # the first may just have broken metadata
            raise ValueError(f"the file is damaged: it is truncated at image {frame + 1}")
        is_extra = tags.get(_TAG.NewSubfileType, 0) & _REDUCED_OR_MASK or tags.get(_TAG.SubfileType) == _REDUCED
        if (_TAG.ImageWidth in tags or _TAG.ImageLength in tags) and not is_extra:
            yield frame
