"""Notices a file that is shorter than its header says. FFmpeg would play what there is, and say nothing."""

import io
from typing import BinaryIO

_UNKNOWN_RIFF_SIZE = 0x7FF0_0000  # and above: written to a pipe
_SLACK_BYTES = 64  # some writers count their header twice, or leave out padding
_MP3_HEAD_BYTES = 64
_MAX_OGG_PAGE_BYTES = 65_307
_MAX_BOXES = 100_000


def check_complete(file: BinaryIO) -> None:
    size_bytes = file.seek(0, io.SEEK_END)
    stated_bytes = _stated_size(file)
    if stated_bytes > size_bytes + _SLACK_BYTES:
        raise ValueError(f"the file is truncated: it has {size_bytes} of {stated_bytes} bytes")


def has_mp3_length(file: BinaryIO) -> bool:
    """Leaves the file's position as it is, since FFmpeg has it open."""
    position = file.tell()
    stated_bytes = _mp3_size(file, _at(file, 0, 128))
    file.seek(position)
    return stated_bytes > 0


def _stated_size(file: BinaryIO) -> int:
    """0 if the file does not say."""
    head = _at(file, 0, 128)
    if head[:4] in (b"RIFF", b"FORM"):
        size = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        return size + 8 if size < _UNKNOWN_RIFF_SIZE else 0
    if head[4:8] == b"ftyp":
        return _mp4_size(file)
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _matroska_size(head)
    return _ogg_size(file) if head[:4] == b"OggS" else _mp3_size(file, head)


def _mp4_size(file: BinaryIO) -> int:
    position = end = 0
    for _ in range(_MAX_BOXES):
        box = _at(file, position, 16)
        size = int.from_bytes(box[:4])
        size = int.from_bytes(box[8:]) if size == 1 else size
        if not 8 <= size < 2**62:
            break
        position += size
        if box[4:8] in (b"mdat", b"moov", b"moof"):  # phones append data of their own, which is no box
            end = position
    return end


def _matroska_size(head: bytes) -> int:
    _, segment, rest = head.partition(b"\x18\x53\x80\x67")
    if not segment or not rest:
        return 0
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width]) & unknown
    return 0 if size == unknown else len(head) - len(rest) + width + size


def _ogg_size(file: BinaryIO) -> int:
    """Ogg states no total, but each page states its own size."""
    start = max(0, file.seek(0, io.SEEK_END) - _MAX_OGG_PAGE_BYTES)
    tail = _at(file, start, _MAX_OGG_PAGE_BYTES)
    page = tail.rfind(b"OggS\0")
    table = page + 27
    segments = int.from_bytes(tail[table - 1 : table])
    return start + table + segments + sum(tail[table : table + segments]) if page >= 0 else 0


def _mp3_size(file: BinaryIO, head: bytes) -> int:
    """From the Xing header, which follows the ID3 tag in the first frame."""
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
    frame = _at(file, start, _MP3_HEAD_BYTES)
    fields = frame.partition(b"Xing")[2] or frame.partition(b"Info")[2]
    has_frames_and_bytes = int.from_bytes(fields[:4]) & 3 == 3
    return int.from_bytes(fields[8:12]) if frame[:1] == b"\xff" and has_frames_and_bytes else 0


def _at(file: BinaryIO, position: int, size_bytes: int) -> bytes:
    file.seek(min(position, file.seek(0, io.SEEK_END)))
    return file.read(size_bytes)
