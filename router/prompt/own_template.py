"""`--chat-template`."""

from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from common.errors import StartupError


def read_template(given: str) -> str:
    """A file's content or, as on vLLM, the template itself."""
    try:
        source = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=source)  # compiles it
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template: cannot read {given} as UTF-8 text: {error}") from error
    except TemplateError as error:
        raise StartupError(f"--chat-template: line {getattr(error, 'lineno', 1)}: {error}") from error
    if "messages" not in source:
        raise StartupError("--chat-template: it does not use `messages`, so no question would reach the model")
    return source
