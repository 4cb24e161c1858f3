"""The page at `/`. It is sent as one document, so that it loads before its user has typed a key."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse

_SCRIPTS = ("common.js", "fleet.js", "timeline.js", "attachments.js", "answer.js", "playground.js")


def page_response(status: int) -> HTMLResponse:
    """It holds no data, so a stranger may have it as the body of a 401."""
    html, policy = _page()
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, "Cache-Control": "no-cache", **challenge})


@cache
def _page() -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
