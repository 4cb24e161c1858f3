"""The requests of a batch, from a file in OpenAI's batch format or from a folder of media."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pypdfium2
from blake3 import blake3

from common.errors import StartupError
from triptych.terminal.questions import data_url

CHAT, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
_ROUTES = CHAT, "/v1/completions", "/v1/responses", "/v1/messages"
_ENDINGS = {
    "image_url": "avif bmp gif heic heif jfif jpeg jpg pdf png tif tiff webp",
    "video_url": "avi flv m2ts m4v mkv mov mp4 mpeg mpg ogv ts webm wmv",
    "audio_url": "aac aif aiff amr caf flac m4a mp3 oga ogg opus wav wma",
}
_PART_TYPES = {f".{ending}": kind for kind, endings in _ENDINGS.items() for ending in endings.split()}


@dataclass(frozen=True)
class Job:
    id: str
    """A digest of what is asked, by which a later run knows the result."""
    custom_id: str | None
    route: str
    content: Callable[[], dict[str, Any]]
    """httpx's arguments for the body. Raises ValueError or OSError if there can be no request."""


def file_jobs(path: Path) -> Iterator[Job]:
    """A line that is no request gives a job that fails."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        seen: set[str] = set()
        for number, line in enumerate(io.TextIOWrapper(raw, encoding, "surrogateescape"), start=1):
            if line := line.strip():
                yield _line_job(line, number, seen)


def _line_job(line: str, number: int, seen: set[str]) -> Job:
    custom_id = None
    try:
        request = json.loads(line.encode())
        if not isinstance(request, dict) or not isinstance(request.get("custom_id"), str):
            raise ValueError("it must be an object with a string as its custom_id")
        if request["custom_id"] in seen:
            raise ValueError(f"an earlier line has the custom_id {request['custom_id']!r}")
        seen.add(custom_id := request["custom_id"])
        route, body = request.get("url"), request.get("body")
        if route not in _ROUTES or request.get("method", "POST") != "POST":
            raise ValueError(f"it must POST to one of these as its url: {', '.join(_ROUTES)}")
        if not isinstance(body, dict) or body.get("stream"):
            raise ValueError("its body must be an object, and must not ask for a stream")
    except UnicodeError:
        return Job(_id(number, line), None, "", partial(_refuse, f"line {number}: it is not UTF-8"))
    except (ValueError, RecursionError) as error:
        return Job(_id(number, line), custom_id, "", partial(_refuse, f"line {number}: {error}"))
    return Job(_id(custom_id, route, body), custom_id, route, partial(_json, body))


def media_files(folder: Path, only_sound: bool = False) -> tuple[list[Path], list[Path]]:
    """Those with a known ending, and the others. Hidden files and folders are neither. `folder` may be one file."""
    visible = (
        path for path in folder.rglob("*") if not any(name.startswith(".") for name in path.relative_to(folder).parts)
    )
    files = sorted(path for path in visible if path.is_file()) if folder.is_dir() else [folder]
    unwanted = ("", "image_url") if only_sound else ("",)
    wanted = [path for path in files if _part_type(path) not in unwanted]
    return wanted, [path for path in files if _part_type(path) in unwanted]


def folder_jobs(
    folder: Path, files: list[Path], prompt: str | None, fields: dict[str, Any], each_page: bool
) -> Iterator[Job]:
    """Without a `prompt`, the files are transcribed."""
    for path in files:
        name = path.relative_to(folder).as_posix()
        if prompt is None:
            yield Job(_id(name, fields), name, TRANSCRIPTIONS, partial(_upload, path, fields))
            continue
        pages = _page_count(path) if each_page and path.suffix.lower() == ".pdf" else 0
        sources: dict[str, Callable[[], bytes]] = {
            f"{name}#page={index + 1}": partial(_page, path, index) for index in range(pages)
        }
        for custom_id, read in (sources or {name: path.read_bytes}).items():
            yield Job(
                _id(custom_id, prompt, fields), custom_id, CHAT, partial(_chat, _part_type(path), read, prompt, fields)
            )


def read_schema(path: Path) -> dict[str, Any]:
    """As a `response_format`."""
    try:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": json.loads(path.read_bytes())}}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as JSON: {error}") from error


def _part_type(path: Path) -> str:
    return _PART_TYPES.get(path.suffix.lower(), "")


def _page_count(path: Path) -> int:
    """0 for a file that cannot be opened. It is then sent whole, and the router says what is wrong with it."""
    try:
        with closing(pypdfium2.PdfDocument(path)) as document:
            return len(document)
    except (OSError, pypdfium2.PdfiumError):
        return 0


def _page(path: Path, index: int) -> bytes:
    file = io.BytesIO()
    try:
        with closing(pypdfium2.PdfDocument(path)) as whole:
            if whole.get_formtype():  # what is filled in belongs to the document, and a copied page would lose it
                for other in reversed(range(len(whole))):
                    if other != index:
                        whole.del_page(other)
                whole.save(file)
            else:
                with closing(pypdfium2.PdfDocument.new()) as part:
                    part.import_pages(whole, [index])
                    part.save(file)
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"cannot read page {index + 1}: {error}") from error
    return file.getvalue()


def _chat(part_type: str, read: Callable[[], bytes], prompt: str, fields: dict[str, Any]) -> dict[str, Any]:
    media = {"type": part_type, part_type: {"url": data_url(read())}}
    return _json(fields | {"messages": [{"role": "user", "content": [media, {"type": "text", "text": prompt}]}]})


def _upload(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    return {"data": fields, "files": {"file": path.read_bytes()}}


def _json(body: dict[str, Any]) -> dict[str, Any]:
    return {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}}


def _refuse(reason: str) -> dict[str, Any]:
    raise ValueError(reason)


def _id(*asked: object) -> str:
    return f"batch_req_{blake3(json.dumps(asked, sort_keys=True).encode()).hexdigest(16)}"
