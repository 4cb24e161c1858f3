"""Published chat templates, from the package that `make` installs for them."""

from importlib.metadata import distribution
from types import SimpleNamespace

from transformers import AutoTokenizer

from common.wire import Modality
from router.prompt.template import ChatTemplate

_FOLDER = distribution("trl").locate_file("trl/chat_templates")
PUBLISHED = sorted(path.stem for path in _FOLDER.glob("*.jinja") if "training" not in path.stem)


def published(name):
    return (_FOLDER / f"{name}.jinja").read_text()


def load(folder, source, has_media=False, **formats):
    """A tokenizer with that template, and what the router makes of it."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = source
    markers = {Modality.IMAGE: "<image>"}
    processor = SimpleNamespace(
        reference=tokenizer, video_template=None, markers=markers, placeholders=(), adds_special_tokens=True
    )
    return tokenizer, ChatTemplate(tokenizer, processor if has_media else None, **formats)
