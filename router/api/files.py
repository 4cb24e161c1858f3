"""A file in a message, as every API has one. Its type or name says whether it is text, sound, video or pages."""

import base64
import io
import mimetypes
import re

from common.api.fields import SplitText
from common.wire import Modality
from router.api.json_body import MAX_TEXT_BYTES
from router.errors import RequestError, refusal
from router.request import MediaRef, as_data_url

_MODALITIES = {"audio": Modality.AUDIO, "video": Modality.VIDEO}
_MAX_NAME = 255
_TYPES = mimetypes.MimeTypes()  # its own table, and not the host's
_TYPES.readfp(io.StringIO("text/plain md rst yaml yml toml log jsonl"))
_TEXT_TYPE = re.compile(r"text/.*|application/(.*[+-])?(json|jsonl|ndjson|xml|yaml|toml|sql|javascript|sh)")


def file_part(data: str | SplitText, filename: str | None, where: str, low_detail: bool = False) -> str | MediaRef:
    """`data` is a data URL, or bare base64."""
    url = as_data_url(data)
    header = url.parts[0].partition(",")[0]
    declared = header.removeprefix("data:").partition(";")[0].lower()
    named = _TYPES.guess_type((filename or "")[-_MAX_NAME:])[0] or ""
    # Browsers call any unknown file an octet stream, and on Windows a CSV file an Excel sheet.
    media_type = named if declared in ("", "application/octet-stream", "application/vnd.ms-excel") else declared
    if not _TEXT_TYPE.fullmatch(media_type[:_MAX_NAME]):
        return MediaRef(_MODALITIES.get(media_type.partition("/")[0], Modality.IMAGE), url, low_detail, where)
    if not header.endswith(";base64"):
        raise refusal(where, "a text file must be in base64")
    try:
        text = base64.b64decode(whole_text(url, where)[len(header) + 1 :]).decode("utf-8-sig")
    except ValueError as error:
        raise refusal(where, f"a text file must be UTF-8 in base64: {error}") from error
    return set_apart(text.replace("\r\n", "\n"), filename)


def whole_text(text: str | SplitText, where: str) -> str:
    parts = SplitText.of(text).parts
    if sum(map(len, parts)) > MAX_TEXT_BYTES:
        raise RequestError(f"{where}: a text may have {MAX_TEXT_BYTES >> 20} MiB", status=413, code="body_too_large")
    return "".join(parts)


def set_apart(text: str, title: str | None) -> str:
    """Many templates print a message's parts with nothing between them."""
    return f"\n{title}:\n{text}\n\n" if title else f"\n{text}\n\n"


def no_stored_files(where: str) -> RequestError:
    return refusal(where, "this server stores no files; send the file's data or its URL")
